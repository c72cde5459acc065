//! The supervisor's settings.

use std::path::PathBuf;
use std::time::Duration;

/// How a supervisor works.
#[derive(Clone, Debug)]
pub struct Options {
    /// Whether the supervisor mounts tmpfs and creates device nodes. Defaults to true for root. If false,
    /// daemons get plain directories, which real clients cannot use.
    pub privileged: bool,
    /// The directory in which device nodes are created, normally `/dev`.
    pub dev: PathBuf,
    /// The interval between liveness probes of a daemon.
    pub probe_every: Duration,
    /// The timeout of each command to a daemon.
    pub answer_within: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            privileged: rustix::process::geteuid().is_root(),
            dev: "/dev".into(),
            probe_every: Duration::from_secs(15),
            answer_within: Duration::from_secs(10),
        }
    }
}
