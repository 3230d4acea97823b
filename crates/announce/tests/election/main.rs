//! The holder election on a simulated link.

mod hostile;
mod lan;
mod schedules;
mod stories;
