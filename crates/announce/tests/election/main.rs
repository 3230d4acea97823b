//! The holder election on a simulated link.

mod fitness;
mod hostile;
mod lan;
mod schedules;
mod stories;
