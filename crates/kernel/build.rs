//! Compiles the steering program.

use std::env;
use std::path::Path;
use std::process::{Command, ExitCode};

const REMEDY: &str = "MoorLB's eBPF program needs clang 14 or later with the BPF target. Install it \
    (apt-get install clang, dnf install clang), or set CLANG to its path.";

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let big_endian = env::var("CARGO_CFG_TARGET_ENDIAN").is_ok_and(|endian| endian == "big");
    let object = Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("steer.o");
    let status = Command::new(&clang)
        .args(["-target", if big_endian { "bpfeb" } else { "bpfel" }])
        // Newer instruction sets are missing from some 32-bit kernels' compilers.
        .args(["-mcpu=v2", "-O2", "-nostdinc", "-fno-stack-protector"])
        .args(["-Wall", "-Wextra", "-Wno-missing-field-initializers", "-c", "bpf/steer.c", "-o"])
        .arg(object)
        .status();
    match status {
        Ok(status) if status.success() => return ExitCode::SUCCESS,
        Ok(status) => eprintln!("{clang} could not compile bpf/steer.c ({status}). {REMEDY}"),
        Err(error) => eprintln!("Cannot run {clang}: {error}. {REMEDY}"),
    }
    ExitCode::FAILURE
}
