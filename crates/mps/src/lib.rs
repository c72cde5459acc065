//! CUDA MPS control daemons that outlive the program that wants them.
//!
//! One process leaves wishes in a [`Directory`], and another runs [`supervise`] on it. They share nothing
//! else, so either may be restarted or upgraded alone. The directory must have the same path for both
//! and on the host.
//!
//! ```text
//! supervisor             locked while a supervisor runs
//! wishes/<id>            a daemon that is wanted, and the boot in which it is
//! run/<id>/              locked while a supervisor keeps it, or any of its processes lives
//! run/<id>/report        how the last start went
//! run/<id>/{pipe,shm}    for the clients; they outlast the daemon's restarts
//! run/<id>/log           for the daemon, should it write files
//! ```

mod daemon_spec;
mod directory;
mod files;
mod place;
mod supervisor;

use std::path::PathBuf;
use std::time::Duration;

pub use daemon_spec::{DaemonSpec, Device, DeviceNode};
pub use directory::{Directory, Status};
pub use supervisor::{Options, supervise};

/// Why the directory could not be used as asked.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No daemon can be run like this. A retry won't help.
    #[error("{0}")]
    Invalid(String),
    /// A step on a file failed.
    #[error("cannot {action} {}: {cause}", .path.display())]
    Io {
        /// The step.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: std::io::Error,
    },
    /// A withdrawn daemon has not ended yet.
    #[error("the MPS daemon {0} has not ended within {1:?}; if its server is stuck on the GPU, reset that")]
    Lingering(String, Duration),
}
