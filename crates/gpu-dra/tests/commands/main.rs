//! The commands that run anywhere, as the real program.

#![allow(clippy::unwrap_used)]

mod completions;
mod manifests;
mod status;
mod validate;

use std::process::Command;

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpu-dra");

/// With no environment and no home, so that it finds no cluster but the test's own.
fn gpu_dra(command: &str) -> Command {
    let mut program = Command::new(PROGRAM);
    program.env_clear().env("HOME", "/nonexistent").arg(command);
    program
}

/// Whether a file with this content is valid, and the lines that say why.
fn validate(content: impl AsRef<[u8]>, flags: &[&str]) -> (bool, String) {
    let directory = tempfile::tempdir().unwrap();
    testkit::write(directory.path().join("in"), content);
    let output = gpu_dra("validate").current_dir(&directory).arg("in").args(flags).output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}
