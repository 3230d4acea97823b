//! The proxy on real loopback sockets.
#![allow(clippy::unwrap_used)]

mod health;
mod reloads;
mod rig;
mod streams;
mod udp;
