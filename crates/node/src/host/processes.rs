//! The host's processes, and the pods that they are in.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

/// The length of a static pod's UID, which is a bare hash. Other pod UIDs are longer, because they have dashes.
const SHORTEST_UID: usize = 32;

/// Each process's ID and directory.
pub fn processes(proc: &Path) -> io::Result<impl Iterator<Item = (u32, PathBuf)>> {
    let numbered = |entry: fs::DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()));
    Ok(fs::read_dir(proc)?.flatten().filter_map(numbered))
}

/// The UID of a process's pod, from its `cgroup` file. Unlike `environ`, that file is readable while the process is
/// stuck in the NVIDIA driver.
pub fn pod_of(process: &Path) -> Option<String> {
    read_pod(process).ok()?
}

/// One process of each pod that has any, by the pod's UID. It fails if a process that still exists can't be read.
pub fn pods_of_processes(proc: &Path) -> io::Result<BTreeMap<String, u32>> {
    let with_id = |(id, process): (u32, PathBuf)| Some(read_pod(&process).transpose()?.map(|pod| (pod, id)));
    processes(proc)?.filter_map(with_id).collect()
}

fn read_pod(process: &Path) -> io::Result<Option<String>> {
    match fs::read(process.join("cgroup")) {
        Err(error)
            if error.kind() == ErrorKind::NotFound || Errno::from_io_error(&error) == Some(Errno::SRCH) =>
        {
            Ok(None)
        }
        read => Ok(pod_in(&String::from_utf8_lossy(&read?))),
    }
}

pub(super) fn pod_in(cgroups: &str) -> Option<String> {
    cgroups.split(['/', '\n', ':']).find_map(pod_of_cgroup)
}

/// The pod UID in a cgroup name: `pod<UID>`, or under systemd `kubepods-<class>-pod<UID with underscores>.slice`.
pub fn pod_of_cgroup(name: &str) -> Option<String> {
    let uid = name.trim_end_matches(".slice").rsplit_once("pod")?.1.replace('_', "-");
    (uid.len() >= SHORTEST_UID && uid.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-')).then_some(uid)
}

/// The name and directory of each process that has one of these names and is not in a pod.
pub fn host_processes(host_proc: &Path, names: &[&'static str]) -> io::Result<Vec<(&'static str, PathBuf)>> {
    let named = |(_, process): (u32, PathBuf)| {
        let own = fs::read_to_string(process.join("comm")).ok()?;
        Some((*names.iter().find(|name| **name == own.trim_end())?, process))
    };
    Ok(processes(host_proc)?.filter_map(named).filter(|(_, process)| pod_of(process).is_none()).collect())
}

/// The value of one of these flags in a process's `cmdline`.
pub fn flag_value<'a>(command_line: &'a str, flags: &[&str]) -> Option<&'a str> {
    command_line.split(['\0', '=']).skip_while(|word| !flags.contains(word)).nth(1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_process_that_has_ended_is_told_from_one_that_cannot_be_read() {
        let (proc, uid) = (tempfile::tempdir().unwrap(), "a".repeat(SHORTEST_UID));
        testkit::write(proc.path().join("1/comm"), "");
        testkit::write(
            proc.path().join("2/cgroup"),
            [format!("0::/kubepods/pod{uid}/").as_bytes(), b"\xff"].concat(),
        );
        assert_eq!(pods_of_processes(proc.path()).unwrap(), [(uid, 2)].into());
        fs::create_dir(proc.path().join("1/cgroup")).unwrap();
        assert!(pods_of_processes(proc.path()).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_pod_is_found_under_either_naming_and_from_any_cgroup_namespace(
            uid in "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32}",
            below in "[a-z/.é-]{0,20}",
        ) {
            let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
            for cgroups in [
                format!("0::/kubepods/burstable/pod{uid}/{below}\n"),
                format!("4:cpu,cpuacct:/../../pod{uid}\n0::/\n"),
                format!("0::/kubepods.slice/kubepods-burstable.slice/{slice}/{below}\n"),
                format!("0::/system.slice/containerd.service/{slice}:cri-containerd:{below}\n"),
            ] {
                prop_assert_eq!(pod_in(&cgroups), Some(uid.clone()));
            }
            prop_assert_eq!(pod_in(&format!("0::/system.slice/podman{below}\n")), None);
        }
    }
}
