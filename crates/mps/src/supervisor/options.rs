//! The supervisor's settings.

use std::path::PathBuf;
use std::time::Duration;

/// How a supervisor works.
#[derive(Clone, Debug)]
pub struct Options {
    /// Whether it mounts and makes device nodes; by default, if it is root. Otherwise the directories are
    /// plain ones, which real clients can't use.
    pub privileged: bool,
    /// Where it makes the nodes of `/dev`.
    pub dev: PathBuf,
    /// How often a daemon is asked whether it is well.
    pub probe_every: Duration,
    /// How long a daemon has for any answer.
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
