//! The host's processes, and the pods that they are in.

use std::path::{Path, PathBuf};
use std::{fs, io};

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
    pod_in(&fs::read_to_string(process.join("cgroup")).ok()?)
}

fn pod_in(cgroups: &str) -> Option<String> {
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
