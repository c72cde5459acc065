//! Gets the reason for a failed start to the user. runc passes on a hook's standard error, and crun discards it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use crate::oci::Mount;

/// Its files are opened in advance, since the hook gives up the right to open them.
pub(crate) struct Reporter {
    is_discarded: bool,
    outputs: Vec<File>,
}

impl Reporter {
    /// Podman and CRI-O show what the runtime itself prints, so that is one way.
    pub(crate) fn new() -> Self {
        let null = Path::new("/dev/null").metadata().map(|null| null.rdev()).ok();
        let is_discarded =
            rustix::fs::fstat(rustix::stdio::stderr()).is_ok_and(|own| Some(own.st_rdev) == null);
        Self { is_discarded, outputs: is_discarded.then(runtimes_stderr).into_iter().flatten().collect() }
    }

    /// containerd shows only crun's last line, but the kubelet adds the termination log to the container's status.
    pub(crate) fn add_termination_log(&mut self, mounts: &[Mount]) {
        let log = mounts.iter().find(|mount| self.is_discarded && is_termination_log(&mount.source));
        self.outputs.extend(log.and_then(|log| append_to(&log.source, OFlags::NOFOLLOW)));
    }

    pub(crate) fn report(self, message: &str) {
        eprint!("{message}");
        for mut output in self.outputs {
            let _ = output.write_all(message.as_bytes());
        }
    }
}

fn runtimes_stderr() -> Option<File> {
    // Unlike getppid, this numbers the parent as /proc does, also from inside a PID namespace.
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim();
    append_to(format!("/proc/{parent}/fd/2").as_ref(), OFlags::empty())
}

/// The kubelet makes it as `pods/<UID>/containers/<name>/<random>`, wherever the pod has it mounted.
fn is_termination_log(source: &Path) -> bool {
    let from_the_end = |place| source.iter().nth_back(place).unwrap_or_default();
    from_the_end(2) == "containers" && from_the_end(4) == "pods"
}

fn append_to(path: &Path, flags: OFlags) -> Option<File> {
    let flags = flags | OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).ok().map(File::from)
}
