//! `gpu-dra-hook`: the one OCI hook. At `createRuntime` it can [`Grant`] a container its devices, and at
//! `createContainer` its [`Setup`] makes an unchanged image find the library volume.
//!
//! The setup runs as root before `pivot_root`, on files that the image's author chose. So the hook runs
//! and loads nothing, reads no variable, and reaches the image only through [`driver_volume::Root`].
//! Whatever it meets in an image costs at most one step, never the container's start.

mod arguments;
mod compat;
mod grant;
mod links;
mod loader;
mod oci;
mod params;
mod redirect;
mod rootfs;

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

pub use arguments::{Grant, Setup};
use driver_volume::Manifest;

use crate::arguments::Action;
use crate::compat::Choice;
use crate::oci::Container;
use crate::rootfs::Rootfs;

/// The hook's file name.
pub const PROGRAM: &str = "gpu-dra-hook";

const USAGE: &str = "\
usage: gpu-dra-hook setup --volume DIR [--no-compat] < OCI-STATE
       gpu-dra-hook grant [--device c:MAJOR:MINOR]... < OCI-STATE";

/// A fault of the node or the runtime. Nothing in an image causes one.
#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0}\n{USAGE}")]
    Usage(&'static str),
    #[error("cannot read {what}: {cause}")]
    Input { what: String, cause: io::Error },
    #[error("cannot read the library volume {0}: {1}; the gpu-dra plugin rebuilds it")]
    Volume(PathBuf, io::Error),
    #[error("cannot use {0} as the container's root: {1}")]
    Rootfs(PathBuf, io::Error),
    #[error("cannot grant the container its devices: {0}")]
    Grant(#[from] device_cgroup::Error),
}

/// The whole program.
pub fn main() -> ExitCode {
    let mut warnings = Warnings::default();
    let result = Action::parse(std::env::args_os().skip(1), &mut warnings).and_then(|action| match action {
        Some(Action::Setup(setup)) => set_up(&setup, &mut warnings),
        Some(Action::Grant(grant)) => grant::run(&grant, &mut warnings),
        None => Ok(()),
    });
    warnings.0.iter().for_each(|warning| eprintln!("{PROGRAM}: warning: {warning}"));
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{PROGRAM}: {error}");
            ExitCode::FAILURE
        }
    }
}

fn set_up(setup: &Setup, warnings: &mut Warnings) -> Result<(), Error> {
    let container = Container::from_state(io::stdin().lock())?;
    let volume = Manifest::read(&setup.volume).map_err(|cause| Error::Volume(setup.volume.clone(), cause))?;
    let rootfs = Rootfs::open(&container.root, &container.mount_label)
        .map_err(|cause| Error::Rootfs(container.root.clone(), cause))?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));

    let choice = Choice::make(&rootfs, &volume, setup.allow_compat);
    let libraries = loader::libraries(&volume, &choice);
    warnings.note(
        "redirect the volume to the image's libcuda",
        redirect::to_compat(&rootfs, &setup.volume, &choice),
    );
    let is_cached = warnings.note("update /etc/ld.so.cache", loader::update_cache(&rootfs, &libraries));
    links::libraries(&rootfs, &volume, &libraries, is_cached, warnings);
    links::programs(&rootfs, &volume, &container.search_path, warnings);
    links::fixed_paths(&rootfs, &volume, warnings);
    warnings.note("update musl's search path", loader::update_musl_path(&rootfs, volume.machine));
    warnings.note("mask the driver's parameters", params::forbid_node_creation(&rootfs));
    let configured = loader::configure_ldconfig(&rootfs, &choice, &warnings.0);
    warnings.note("configure ldconfig", configured);
    Ok(())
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
