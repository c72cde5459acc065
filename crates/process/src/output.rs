//! What a command prints.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use crate::supervisor::Fatal;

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
