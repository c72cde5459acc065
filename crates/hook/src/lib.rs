//! `gpu-dra-hook`: the one OCI hook. [`Setup`] makes an unchanged image load the driver, [`Mps`] connects
//! a container to its MPS daemon, [`Grant`] lets it open its devices under enforcement, [`LimitMemory`] enforces
//! its share, and [`Refuse`] keeps it off an unhealthy device.
//!
//! The hook runs as root before `pivot_root`, on files that the image's author controls. So the hook runs no
//! program, loads no library, reads no environment variable, and accesses the image only through
//! [`driver_volume::Root`]. A step that fails is skipped with a warning, unless CUDA cannot load without it.

mod arguments;
mod bind;
mod compat;
mod error;
mod glibc;
mod grant;
mod image;
mod links;
mod loader;
mod memory_limit;
mod mps;
mod names;
mod namespaces;
mod oci;
mod other_drivers;
mod params;
mod parent;
mod profile;
mod redirect;
mod report;
mod rootfs;
mod search_path;
mod setup;
mod volume;
mod warnings;

use std::io;
use std::process::ExitCode;

pub use arguments::{Grant, LimitMemory, Mps, Refuse, Setup};
pub use memory_limit::LimitRequest;
pub use names::{PROGRAM, STAGING};

use crate::arguments::Action;
use crate::error::Error;
use crate::report::Reporter;
use crate::warnings::Warnings;

/// The whole program.
pub fn main() -> ExitCode {
    let (mut warnings, mut reporter) = (Warnings::default(), Reporter::new());
    let result = Action::parse(std::env::args_os().skip(1), &mut warnings).and_then(|action| match action {
        Some(Action::Setup(options)) => setup::run(&options, &mut reporter, &mut warnings),
        Some(Action::Mps(_)) => mps::run(&mut reporter, &mut warnings),
        Some(Action::Grant(grant)) => grant::run(&grant, &mut reporter, &mut warnings),
        Some(Action::LimitMemory(limit)) => memory_limit::run(limit, &mut reporter),
        Some(Action::Refuse(Refuse { reason })) => {
            if let Ok(config) = oci::State::read(io::stdin().lock()).and_then(|state| state.config()) {
                reporter.add_termination_log(&config.mounts);
            }
            Err(Error::Refused(reason))
        }
        None => Ok(()),
    });
    warnings.0.iter().for_each(|warning| eprintln!("{PROGRAM}: warning: {warning}"));
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            reporter.report(&format!("{PROGRAM}: {error}\n"));
            ExitCode::FAILURE
        }
    }
}
