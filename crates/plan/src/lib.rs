//! Pure decisions: which Service gets which address, and what each node forwards.
//!
//! Internal to MoorLB: this crate has no stable interface.
