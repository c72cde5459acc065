//! Finds out from the node itself whether a claim's containers still run. The API server may have forgotten them.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use kubelet_plugin::ClaimRef;
use model::record::{Pod, Record};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::task::spawn_blocking;

use crate::host::pod_logs::{POD_LOGS, pods_in};
use crate::host::{Host, pod_cgroups, pods_of_processes};

const MAX_STATE_BYTES: u64 = 64 << 20;

/// The paths from which the node's pods and processes are read.
#[derive(Clone)]
pub struct Containers {
    /// The host's `/proc`.
    pub proc: PathBuf,
    /// The host's `/sys/fs/cgroup`.
    pub cgroups: PathBuf,
    /// The kubelet's `dra_manager_state` file. Only this file lists the pods that join a claim after it is prepared.
    pub kubelet_state: PathBuf,
    /// The kubelet's pod log directory, which gives the names of those pods.
    pub pod_logs: PathBuf,
}

/// The node's running pods and the kubelet's claims at one moment.
pub struct RunningPods {
    /// The UIDs of the pods that have a process.
    running: BTreeSet<String>,
    /// The claims in the kubelet's state file, by claim UID.
    kubelet: io::Result<BTreeMap<String, KubeletClaim>>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Usage {
    /// A container of the claim is running, or that can't be ruled out.
    Possible,
    /// No container is running. The API server decides whether the claim is gone.
    Stopped(ClaimRef),
    /// No container is running, the claim's name is lost, and the kubelet will never unprepare the claim.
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
    /// `kubelet_state` is a path on the host.
    pub fn on(host: &Host, kubelet_state: &Path) -> Self {
        Self {
            proc: host.through_host_root("/proc".as_ref()),
            cgroups: host.through_host_root("/sys/fs/cgroup".as_ref()),
            kubelet_state: host.through_host_root(kubelet_state),
            pod_logs: host.resolve_on_host(POD_LOGS.as_ref()),
        }
    }

    /// `None` if neither the host's cgroups nor its processes can be read.
    pub async fn running_pods(&self) -> Option<RunningPods> {
        self.running_pods_among(None).await
    }

    /// Like [`Self::running_pods`], but the answer holds only for this claim.
    pub async fn running_pods_of(&self, record: &Record) -> Option<RunningPods> {
        self.running_pods_among(Some(record.clone())).await
    }

    async fn running_pods_among(&self, only: Option<Record>) -> Option<RunningPods> {
        let containers = self.clone();
        let pods = spawn_blocking(move || containers.read_running_pods(only.as_ref())).await.ok()?;
        pods.inspect_err(|cause| tracing::warn!("cannot list the host's processes: {cause}")).ok()
    }

    fn read_running_pods(&self, only: Option<&Record>) -> io::Result<RunningPods> {
        // Read the kubelet's state first, so that each pod in it has either started before the cgroups are read, or
        // never will.
        let by_uid = |claim: KubeletClaim| (claim.uid.clone(), claim);
        let kubelet = self.kubelet_claims().map(|claims| claims.into_iter().map(by_uid).collect());
        let pods = RunningPods { running: BTreeSet::new(), kubelet };
        let is_wanted = |pod: &str| only.is_none_or(|record| pods.all_of(record).any(|own| own == pod));
        let running = pod_cgroups::running_pods(&self.cgroups, is_wanted)
            .or_else(|_| pods_of_processes(&self.proc).map(|pods| pods.into_keys().collect()))?;
        Ok(RunningPods { running, ..pods })
    }

    /// The ID of a process of this pod. This reads a file of every process.
    pub async fn process_in(&self, pod: &str) -> Option<u32> {
        let proc = self.proc.clone();
        spawn_blocking(move || pods_of_processes(&proc)).await.ok()?.ok()?.remove(pod)
    }

    /// Whether a claim may have pods, and so justifies [`Self::running_pods_of`].
    pub fn may_have_pods(&self, record: &Record) -> bool {
        !record.pods.is_empty() || self.kubelet_may_know(&record.uid)
    }

    pub fn kubelet_may_know(&self, uid: &str) -> bool {
        let is_known = |claims: Vec<KubeletClaim>| claims.iter().any(|claim| claim.uid == uid);
        self.kubelet_claims().map_or_else(|error| error.kind() != ErrorKind::NotFound, is_known)
    }

    /// Updates each record with the pods that use its claim now. The kubelet prepares a claim only for its first pod.
    pub fn update_pods(&self, records: &mut [Record]) {
        let logged = LazyCell::new(|| pods_in(&self.pod_logs).unwrap_or_default());
        let pods = |claim: KubeletClaim| Some((claim.uid, claim.pods?));
        let by_claim: BTreeMap<_, _> = self.kubelet_claims().into_iter().flatten().filter_map(pods).collect();
        for record in records {
            let Some(uids) = by_claim.get(&record.uid) else { continue };
            let named = |uid: &String| {
                let recorded = record.pods.iter().find(|pod| pod.uid == *uid).map(|pod| &pod.name);
                let name =
                    recorded.or_else(|| logged.iter().find(|pod| pod.uid == *uid).map(|pod| &pod.name));
                Pod { name: name.unwrap_or(uid).clone(), uid: uid.clone() }
            };
            record.pods = uids.keys().map(named).collect();
        }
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

impl RunningPods {
    /// Whether one of the claim's pods has a process, or its pods can't be determined. A claim that is reserved for a
    /// PodGroup names no pods, so only the kubelet knows them.
    pub fn may_run(&self, record: &Record) -> bool {
        let is_unreadable = self.kubelet.as_ref().is_err_and(|error| error.kind() != ErrorKind::NotFound);
        self.running_pod(record).is_some() || is_unreadable && record.pods.is_empty()
    }

    /// The UID of one of the claim's pods that has a process.
    pub fn running_pod<'a>(&'a self, record: &'a Record) -> Option<&'a String> {
        self.all_of(record).find(|pod| self.running.contains(*pod))
    }

    fn all_of<'a>(&'a self, record: &'a Record) -> impl Iterator<Item = &'a String> {
        let later = self.known(record).into_iter().flat_map(|claim| &claim.pods).flat_map(BTreeMap::keys);
        record.pods.iter().map(|pod| &pod.uid).chain(later)
    }

    /// The claim's pods that only the kubelet knows. Their UIDs stand in for their names.
    pub fn unrecorded_pods(&self, record: &Record) -> Vec<Pod> {
        let unrecorded = self.all_of(record).filter(|uid| record.pods.iter().all(|pod| pod.uid != **uid));
        unrecorded.map(|uid| Pod { name: uid.clone(), uid: uid.clone() }).collect()
    }

    fn known(&self, record: &Record) -> Option<&KubeletClaim> {
        self.kubelet.as_ref().ok()?.get(&record.uid)
    }

    pub fn usage(&self, record: &Record) -> Usage {
        if self.may_run(record) {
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
