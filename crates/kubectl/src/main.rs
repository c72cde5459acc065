//! `kubectl gpu-dra`.

use clap::Parser;

fn main() -> std::process::ExitCode {
    output::exit_code(kubectl::cli::Command::parse().run())
}
