//! The read-only commands, run as the real program.

#![allow(clippy::unwrap_used)]

mod completions;
mod devices;
mod doctor;
mod manifests;
mod preflight;
mod status;
mod validate;

use std::path::PathBuf;
use std::process::Command;

use testkit::Host;

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpu-dra");

/// Runs with no environment and no home, so that the command finds no cluster but the test's own.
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

fn host_with(profile: &str, gpus: u32) -> Host {
    let host = Host::bare(PROGRAM);
    host.install(&gpu_sim::Hardware::new(profile, gpus).unwrap());
    host
}

/// The simulated driver's files whose names match a shell pattern.
fn driver_files(host: &Host, pattern: &str) -> Vec<PathBuf> {
    let found = testkit::stdout_of(Command::new("find").arg(host.path("root")).args(["-name", pattern]));
    found.lines().map(PathBuf::from).collect()
}
