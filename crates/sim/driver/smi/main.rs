//! The simulated `nvidia-smi`. Like the real one it finds NVML through the loader, and knows nothing else.

#![allow(unsafe_code)]

mod command;
mod compute_mode;
mod compute_policy;
mod nvml;
mod reset;
mod usage;

use std::process::ExitCode;

use nvml::{Nvml, Result};
use usage::USAGE;

fn run(arguments: &[&str]) -> Result<()> {
    let fields = match arguments {
        [] | ["-L" | "--list-gpus"] => None,
        [query, "--format=csv,noheader,nounits"] => Some(query.strip_prefix("--query-gpu=").ok_or(USAGE)?),
        _ => return Err(USAGE.into()),
    };
    let nvml = Nvml::start()?;
    let gpus = nvml.gpus()?;
    for gpu in &gpus {
        let row =
            |fields: &str| fields.split(',').map(|field| nvml.field(field, *gpu)).collect::<Result<Vec<_>>>();
        println!("{}", fields.map_or_else(|| nvml.listing(*gpu), |fields| Ok(row(fields)?.join(", ")))?);
    }
    if gpus.is_empty() { Err("no devices were found".into()) } else { Ok(()) }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match arguments[..] {
        ["compute-policy", ref options @ ..] => command::exit_code(compute_policy::run(options)),
        ["-i", ids, "-c", mode] => command::exit_code(compute_mode::run(ids, mode)),
        ["-r" | "--gpu-reset"] => command::exit_code(reset::run(None)),
        ["-r" | "--gpu-reset", "-i", ids] | ["-i", ids, "-r" | "--gpu-reset"] => {
            command::exit_code(reset::run(Some(ids)))
        }
        _ => run(&arguments)
            .inspect_err(|error| eprintln!("nvidia-smi: {error}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS),
    }
}
