//! Runs CUDA MPS control daemons in a separate process, so that they outlive the program that requests them.
//!
//! One process writes [`DaemonSpec`]s to a [`Directory`], and another runs [`supervise`] on that directory.
//! They share nothing else, so either may be restarted or upgraded alone. The directory must have the same
//! path in both processes and on the host.
//!
//! ```text
//! supervisor             locked while a supervisor runs
//! wishes/<id>            the spec of a requested daemon, with the boot ID
//! run/<id>/              locked by the supervisor, and by each of the daemon's processes
//! run/<id>/report        the result of the last start
//! run/<id>/{pipe,shm}    mounted by clients, and kept when the daemon restarts
//! run/<id>/log           the daemon's log directory
//! ```

mod daemon_spec;
mod directory;
mod error;
mod files;
mod run_directory;
mod supervisor;

pub use daemon_spec::{DaemonSpec, Device, DeviceNode};
pub use directory::{Directory, Status};
pub use error::Error;
pub use supervisor::{Options, supervise};
