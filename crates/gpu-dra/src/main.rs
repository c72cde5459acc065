//! `gpu-dra`: parses the flags into plain settings, and runs the crate that has the command.

mod cli;

use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    // A link with this name makes the program a kubectl plugin.
    if Path::new(&std::env::args_os().next().unwrap_or_default()).ends_with("kubectl-gpu_dra") {
        return output::exit_code(kubectl::cli::Command::parse().run());
    }
    output::exit_code(cli::Command::parse().run())
}
