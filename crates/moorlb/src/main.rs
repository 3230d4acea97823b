//! The `moorlb` command.

fn main() {}
