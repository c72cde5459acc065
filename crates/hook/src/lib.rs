//! `gpu-dra-hook`: the one OCI hook. [`Setup`] makes an unchanged image load the driver, [`Mps`] connects
//! a container to its MPS daemon, [`Grant`] lets it open its devices under enforcement, and [`Refuse`] keeps
//! it off an unhealthy device.
//!
//! The hook runs as root before `pivot_root`, on files that the image's author chose. So it runs and
//! loads nothing, reads no variable, and reaches the image only through [`driver_volume::Root`].
//! It skips a step that the image makes impossible, unless CUDA could not load without that step.

mod arguments;
mod bind;
mod compat;
mod glibc;
mod grant;
mod image;
mod links;
mod loader;
mod mps;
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

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

pub use arguments::{Grant, Mps, Refuse, Setup};

use crate::arguments::Action;
use crate::report::Reporter;

/// The hook's file name.
pub const PROGRAM: &str = "gpu-dra-hook";

/// Where a CDI spec mounts things for the hook to put in place. A CDI mount would replace a pod's own
/// mount of the same path, so specs use only this directory, which no pod has a reason to mount.
pub const STAGING: &str = "/.gpu-dra";

const USAGE: &str = "\
usage: gpu-dra-hook setup --volume DIR [--staged] [--bind PATH]... [--no-compat] < OCI-STATE
       gpu-dra-hook mps < OCI-STATE
       gpu-dra-hook refuse REASON < OCI-STATE
       gpu-dra-hook grant [--device c:MAJOR:MINOR]... < OCI-STATE";

/// Why the container must not start.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0}\n{USAGE}")]
    Usage(&'static str),
    #[error("cannot read {what}: {cause}")]
    Input { what: String, cause: io::Error },
    #[error("cannot read the library volume {0}: {1}; the gpu-dra plugin rebuilds it")]
    Volume(PathBuf, io::Error),
    #[error("cannot enter the container's namespaces: {0}; use runc or crun")]
    Namespaces(io::Error),
    #[error("cannot use {0} as the container's root: {1}")]
    Rootfs(PathBuf, io::Error),
    #[error("CUDA could not load in this container: {0}")]
    Cuda(String),
    #[error("MPS could not work in this container: {0}")]
    Mps(String),
    #[error("{0}")]
    Refused(String),
    #[error("cannot grant the container its devices: {0}")]
    Grant(#[from] device_cgroup::Error),
}

/// The whole program.
pub fn main() -> ExitCode {
    let (mut warnings, mut reporter) = (Warnings::default(), Reporter::new());
    let result = Action::parse(std::env::args_os().skip(1), &mut warnings).and_then(|action| match action {
        Some(Action::Setup(options)) => setup::run(&options, &mut reporter, &mut warnings),
        Some(Action::Mps(_)) => mps::run(&mut reporter, &mut warnings),
        Some(Action::Grant(grant)) => grant::run(&grant, &mut reporter, &mut warnings),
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

/// Steps that were skipped.
#[derive(Default)]
struct Warnings(Vec<String>);

impl Warnings {
    fn ignore(&mut self, what: &str, argument: &OsStr) {
        self.0.push(format!("ignoring the unknown {what} {argument:?}"));
    }

    /// Returns whether the step worked.
    fn note(&mut self, step: impl std::fmt::Display, result: io::Result<()>) -> bool {
        result.map_err(|cause| self.0.push(format!("cannot {step}: {cause}"))).is_ok()
    }
}
