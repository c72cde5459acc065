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
mod error;
mod files;
mod place;
mod supervisor;

pub use daemon_spec::{DaemonSpec, Device, DeviceNode};
pub use directory::{Directory, Status};
pub use error::Error;
pub use supervisor::{Options, supervise};
