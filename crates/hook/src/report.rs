//! Gets the reason for a failed start to the user. runc passes on a hook's standard error, and crun discards it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::oci::Mount;
use crate::parent;

/// Writes an error where the user will see it. Files are opened early, because the hook later drops its
/// privileges.
pub(crate) struct Reporter {
    is_discarded: bool,
    outputs: Vec<File>,
    /// The runtime's `--log` file. Podman shows this log if it has exactly one entry, and otherwise the
    /// runtime's output.
    runtimes_log: Option<File>,
}

impl Reporter {
    /// If the hook's standard error is discarded, opens the runtime's own standard error and log, which
    /// Podman and CRI-O show.
    pub(crate) fn new() -> Self {
        let null = Path::new("/dev/null").metadata().map(|null| null.rdev()).ok();
        let is_discarded =
            rustix::fs::fstat(rustix::stdio::stderr()).is_ok_and(|own| Some(own.st_rdev) == null);
        let open = |path: Option<PathBuf>| append_to(&path?, OFlags::empty());
        let stderr = is_discarded.then(|| open(parent::directory().map(|process| process.join("fd/2"))));
        let log = is_discarded.then(|| open(parent::path_after("--log")));
        Self { is_discarded, outputs: stderr.into_iter().flatten().collect(), runtimes_log: log.flatten() }
    }

    /// Reports to the container's termination log too. containerd shows only crun's last line, but the
    /// kubelet adds that log to the container's status.
    pub(crate) fn add_termination_log(&mut self, mounts: &[Mount]) {
        let log = mounts.iter().find(|mount| self.is_discarded && is_termination_log(&mount.source));
        self.outputs.extend(log.and_then(|log| append_to(&log.source, OFlags::NOFOLLOW)));
    }

    pub(crate) fn report(self, message: &str) {
        eprint!("{message}");
        if let Some(mut log) = self.runtimes_log {
            let _ = writeln!(log, "{}", serde_json::json!({"level": "error", "msg": message.trim_end()}));
        }
        for mut output in self.outputs {
            let _ = output.write_all(message.as_bytes());
        }
    }
}

/// The kubelet creates the termination log as `pods/<UID>/containers/<name>/<random>`, wherever the pod
/// mounts it.
fn is_termination_log(source: &Path) -> bool {
    let from_the_end = |place| source.iter().nth_back(place).unwrap_or_default();
    from_the_end(2) == "containers" && from_the_end(4) == "pods"
}

fn append_to(path: &Path, flags: OFlags) -> Option<File> {
    let flags = flags | OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).ok().map(File::from)
}
