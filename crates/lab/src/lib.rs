//! A real Kubernetes cluster in network namespaces, for tests, benchmarks and the demo.
//!
//! Internal to MoorLB: this crate has no stable interface.
