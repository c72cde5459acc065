//! The commands besides the plugin and the controller.

pub mod cdi;
pub mod completions;
pub mod devices;
pub mod doctor;
pub mod helm_hooks;
mod local;
pub mod mps;
mod selector;
pub mod status;
mod text;
pub mod validate;
pub mod volume;

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use crate::Fatal;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Output {
    Text,
    Json,
}

/// A reader that has seen enough, such as `head`, is no failure.
fn print(text: &str) -> Result<(), Fatal> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn warn(warnings: impl IntoIterator<Item = impl Display>) {
    warnings.into_iter().for_each(|warning| eprintln!("gpu-dra: warning: {warning}"));
}
