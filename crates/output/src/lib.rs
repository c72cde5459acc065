//! What a command prints.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

pub mod finding;
pub mod text;

use std::fmt::Display;
use std::io::{ErrorKind, Write};

/// Why a command fails.
pub type Fatal = Box<dyn std::error::Error + Send + Sync>;

/// The form of a command's result.
#[derive(Clone, Copy)]
pub enum Output {
    /// For people.
    Text,
    /// For scripts.
    Json,
}

/// Writes to standard output. A closed pipe, as with `| head`, is not an error.
pub fn print(text: &str) -> Result<(), Fatal> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Writes each warning to standard error.
pub fn warn(warnings: impl IntoIterator<Item = impl Display>) {
    warnings.into_iter().for_each(|warning| eprintln!("gpu-dra: warning: {warning}"));
}

/// Prints the reason of a failure.
pub fn exit_code(outcome: Result<(), Fatal>) -> std::process::ExitCode {
    outcome.map_err(|error| eprintln!("gpu-dra: {error}")).map_or(1.into(), |()| 0.into())
}
