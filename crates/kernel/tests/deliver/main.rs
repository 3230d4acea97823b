//! The deliver stage against the real `nft` and kernel, each test in empty network namespaces of its own.

#![cfg(test)]

mod affinity;
mod drops;
mod guests;
mod handshakes;
mod network;
mod replacing;
mod scale;
mod support;
mod tables;
mod traffic;
