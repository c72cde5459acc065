//! Whether a claim's containers still run, as the node itself shows it. The API server may have forgotten them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use kubelet_plugin::ClaimRef;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Record;

const MAX_STATE_BYTES: u64 = 64 << 20;
const UID_LENGTH: usize = 36;

/// Where to look.
#[derive(Clone)]
pub struct Containers {
    /// The host's `/proc`.
    pub proc: PathBuf,
    /// The kubelet's `dra_manager_state`. Only it knows the later pods of a shared claim.
    pub kubelet_state: PathBuf,
}

/// The node at one moment.
pub struct Census {
    /// The UIDs of the pods that have a process.
    running: BTreeSet<String>,
    kubelet: io::Result<Vec<KubeletClaim>>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Usage {
    /// A container runs, or that can't be ruled out.
    Possible,
    /// None does. It is for the API server to say whether this claim is gone.
    Stopped(ClaimRef),
    /// None does, the claim's name is lost, and the kubelet will never ask about it.
    Forgotten,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct KubeletClaim {
    #[serde(rename = "ClaimUID")]
    uid: String,
    claim_name: String,
    namespace: String,
    #[serde(rename = "PodUIDs")]
    pods: Option<BTreeMap<String, IgnoredAny>>,
}

impl Containers {
    pub fn census(&self) -> io::Result<Census> {
        // First, so that a pod which it lists has either started before the scan, or never will.
        let kubelet = self.kubelet_claims();
        let running = processes(&self.proc)?.filter_map(|(_, process)| pod_of(&process)).collect();
        Ok(Census { running, kubelet })
    }

    /// The UIDs of the pods that the kubelet knows for each claim, by the claim's.
    pub fn pods_by_claim(&self) -> BTreeMap<String, Vec<String>> {
        let pods = |claim: KubeletClaim| (claim.uid, claim.pods.unwrap_or_default().into_keys().collect());
        self.kubelet_claims().into_iter().flatten().map(pods).collect()
    }

    fn kubelet_claims(&self) -> io::Result<Vec<KubeletClaim>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Envelope {
            data: String,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct State {
            #[serde(deserialize_with = "Option::deserialize")]
            claim_info_state_list: Option<Vec<KubeletClaim>>,
        }
        let mut bytes = Vec::new();
        File::open(&self.kubelet_state)?.take(MAX_STATE_BYTES).read_to_end(&mut bytes)?;
        let Envelope { data } = serde_json::from_slice(&bytes)?;
        Ok(serde_json::from_str::<State>(&data)?.claim_info_state_list.unwrap_or_default())
    }
}

impl Census {
    /// Whether one of its pods is seen to have a process.
    pub fn runs(&self, record: &Record) -> bool {
        let later = self.known(record).into_iter().flat_map(|claim| &claim.pods).flat_map(BTreeMap::keys);
        record.pods.iter().map(|pod| &pod.uid).chain(later).any(|pod| self.running.contains(pod))
    }

    fn known(&self, record: &Record) -> Option<&KubeletClaim> {
        self.kubelet.iter().flatten().find(|claim| claim.uid == record.uid)
    }

    pub fn usage(&self, record: &Record) -> Usage {
        let is_unreadable = self.kubelet.as_ref().is_err_and(|error| error.kind() != ErrorKind::NotFound);
        if self.runs(record) || is_unreadable && record.pods.is_empty() {
            return Usage::Possible;
        }
        let known = self.known(record);
        let (namespace, name) =
            known.map_or((&record.namespace, &record.name), |claim| (&claim.namespace, &claim.claim_name));
        match ClaimRef::new(namespace, name, &record.uid) {
            Ok(claim) => Usage::Stopped(claim),
            Err(_) if self.kubelet.is_ok() => Usage::Forgotten,
            Err(_) => Usage::Possible,
        }
    }
}

/// Each process's ID and directory.
pub fn processes(proc: &Path) -> io::Result<impl Iterator<Item = (u32, PathBuf)>> {
    let numbered = |entry: fs::DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()));
    Ok(fs::read_dir(proc)?.flatten().filter_map(numbered))
}

/// The UID of a process's pod. Unlike its `environ`, this file is readable while it is stuck in the driver.
pub fn pod_of(process: &Path) -> Option<String> {
    pod_in(&fs::read_to_string(process.join("cgroup")).ok()?)
}

/// A pod's cgroup is `pod<UID>`, or under systemd `kubepods-<class>-pod<UID with underscores>.slice`.
fn pod_in(cgroups: &str) -> Option<String> {
    let uid = |name: &str| {
        let uid = name.trim_end_matches(".slice").rsplit_once("pod")?.1.replace('_', "-");
        let is_uid = uid.len() == UID_LENGTH && uid.bytes().all(|b| b.is_ascii_hexdigit() || b == b'-');
        is_uid.then_some(uid)
    };
    cgroups.split(['/', '\n', ':']).find_map(uid)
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
            uid in "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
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
