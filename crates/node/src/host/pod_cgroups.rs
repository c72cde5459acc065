//! Tells from the host's cgroups which pods have processes. The cost does not grow with the number of processes.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use super::processes::pod_in;

/// Those of the `wanted` pods that have a process. `mount` is the host's `/sys/fs/cgroup`.
///
/// It fails if the hierarchy shows nothing of a kubelet, as in a container that has only its own cgroups.
pub fn running_pods(mount: &Path, wanted: impl Fn(&str) -> bool) -> io::Result<BTreeSet<String>> {
    // Both files count a cgroup's descendants too, whatever the reader's PID namespace.
    let (top, file, if_empty) = match mount.join("cgroup.controllers").try_exists()? {
        true => (mount.into(), "cgroup.events", "populated 0"),
        false => (mount.join("pids"), "pids.current", "0"),
    };
    let (mut running, mut has_kubelet, mut unread) = (BTreeSet::new(), false, vec![top]);
    // The whole tree is searched, since a runtime with another cgroup driver than the kubelet's puts containers elsewhere.
    while let Some(directory) = unread.pop() {
        for cgroup in unless_removed(children(&directory))?.unwrap_or_default() {
            let name = cgroup.file_name().unwrap_or_default().to_string_lossy();
            has_kubelet |= name.contains("kubepods");
            match pod_in(&name) {
                Some(pod) if wanted(&pod) => {
                    let state = unless_removed(fs::read_to_string(cgroup.join(file)))?;
                    let is_empty = state.is_none_or(|state| state.lines().any(|line| line == if_empty));
                    running.extend((!is_empty).then_some(pod));
                }
                Some(_) => {}
                None => unread.push(cgroup),
            }
        }
    }
    if has_kubelet { Ok(running) } else { Err(io::Error::other("the cgroups have no kubepods")) }
}

fn children(cgroup: &Path) -> io::Result<Vec<PathBuf>> {
    let mut children = Vec::new();
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        children.extend(entry.file_type()?.is_dir().then(|| entry.path()));
    }
    Ok(children)
}

/// Only an empty cgroup can be removed. Its open files then give `ENODEV`.
fn unless_removed<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read {
        Err(error)
            if error.kind() == ErrorKind::NotFound || Errno::from_io_error(&error) == Some(Errno::NODEV) =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use testkit::write;

    use super::*;

    const UID: &str = "0b0e5a1c-7f3d-4c55-9d1e-2f6a8b9c0d1e";

    #[test]
    fn a_pod_runs_while_any_of_its_cgroups_has_a_process() {
        let slice = format!("kubepods-burstable-pod{}.slice", UID.replace('-', "_"));
        let places = [
            format!("kubepods/burstable/pod{UID}"),
            format!("kubepods.slice/kubepods-burstable.slice/{slice}"),
            format!("system.slice/containerd.service/{slice}:cri-containerd:c0ffee"),
        ];
        for (marker, top, file, [empty, in_use]) in [
            (
                "cgroup.controllers",
                "",
                "cgroup.events",
                ["populated 0\nfrozen 0\n", "populated 1\nfrozen 0\n"],
            ),
            ("unified/cgroup.controllers", "pids", "pids.current", ["0\n", "10\n"]),
        ] {
            let mount = tempfile::tempdir().unwrap();
            let set = |place: &str, state| write(mount.path().join(top).join(place).join(file), state);
            let running = |wanted| Vec::from_iter(running_pods(mount.path(), |_| wanted).unwrap());
            write(mount.path().join(marker), "");
            set("system.slice", in_use);
            assert!(running_pods(mount.path(), |_| true).is_err(), "no kubelet is to be seen");

            places.iter().for_each(|place| set(place, empty));
            assert!(running(true).is_empty());
            for place in &places {
                set(place, in_use);
                assert_eq!((running(true), running(false)), (vec![UID.into()], Vec::new()), "{place}");
                set(place, empty);
            }
        }
    }

    #[test]
    fn a_cgroup_that_cannot_be_read_does_not_count_as_empty() {
        let mount = tempfile::tempdir().unwrap();
        fs::create_dir_all(mount.path().join(format!("pids/kubepods/pod{UID}/pids.current"))).unwrap();
        assert!(running_pods(mount.path(), |_| true).is_err());
    }
}
