//! `gpu-dra`: parses the flags into plain settings, and runs the crate that has the command.

mod cli;

use std::process::ExitCode;

fn main() -> ExitCode {
    match cli::Command::from_arguments().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gpu-dra: {error}");
            ExitCode::FAILURE
        }
    }
}
