//! The host's processes, and the pods that they are in.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// A static pod's UID is a bare hash. Any other has dashes too.
const SHORTEST_UID: usize = 32;

/// Each process's ID and directory.
pub fn processes(proc: &Path) -> io::Result<impl Iterator<Item = (u32, PathBuf)>> {
    let numbered = |entry: fs::DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()));
    Ok(fs::read_dir(proc)?.flatten().filter_map(numbered))
}

/// The UID of a process's pod. Unlike its `environ`, this file is readable while it is stuck in the driver.
pub fn pod_of(process: &Path) -> Option<String> {
    pod_in(&fs::read_to_string(process.join("cgroup")).ok()?)
}

fn pod_in(cgroups: &str) -> Option<String> {
    cgroups.split(['/', '\n', ':']).find_map(pod_of_cgroup)
}

/// From the name `pod<UID>`, or under systemd `kubepods-<class>-pod<UID with underscores>.slice`.
pub fn pod_of_cgroup(name: &str) -> Option<String> {
    let uid = name.trim_end_matches(".slice").rsplit_once("pod")?.1.replace('_', "-");
    (uid.len() >= SHORTEST_UID && uid.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-')).then_some(uid)
}

/// The processes of these names that are in no pod, each with its name and directory.
pub fn host_processes(host_proc: &Path, names: &[&'static str]) -> io::Result<Vec<(&'static str, PathBuf)>> {
    let named = |(_, process): (u32, PathBuf)| {
        let own = fs::read_to_string(process.join("comm")).ok()?;
        Some((*names.iter().find(|name| **name == own.trim_end())?, process))
    };
    Ok(processes(host_proc)?.filter_map(named).filter(|(_, process)| pod_of(process).is_none()).collect())
}

/// What follows one of these flags in a process's `cmdline`.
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
