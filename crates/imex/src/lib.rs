//! Runs a node's `nvidia-imex` in a process of its own, because a restart of that daemon ends the node's jobs.
//!
//! The plugin writes a [`Request`] to a [`Directory`], and [`supervise`] follows it. They share nothing else, so either
//! may be restarted or upgraded alone. The directory is on the host's `/run`, so a reboot empties it.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

mod config;
mod control;
mod directory;
mod request;
mod running;
mod supervisor;

pub use config::Tls;
pub use control::{CONTROL_PROGRAM, Target, ask_if_ready};
pub use directory::{Directory, Status};
pub use request::{DaemonSpec, Report, Request, State};
pub use supervisor::{Settings, supervise};

/// The daemon's path in a library volume.
pub const PROGRAM: &str = "bin/nvidia-imex";
/// The daemon's name in `/proc`.
pub const PROCESS_NAME: &str = "nvidia-imex";
