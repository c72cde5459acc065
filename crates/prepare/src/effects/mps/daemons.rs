//! Requests and stops the MPS daemons that claims need. The gpu-dra-mps pod runs them, so they outlive the plugin pod.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU64;
use std::time::Duration;

use model::record::{HeldDevice, HeldMps, Record};
use mps::{DaemonSpec, Status};
use node::NodeSnapshot;
use node::specs::edits;

use crate::context::Context;
use crate::effects::effect::Readiness;
use crate::error::Error;

const QUIT_LIMIT: Duration = Duration::from_secs(20);
const RECHECK_LIMIT: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum MpsError {
    #[error("the MPS daemon does not start: {0}")]
    Failed(String),
    #[error("the MPS daemon is still starting; see the log of this node's gpu-dra-mps pod")]
    Slow,
    #[error(
        "no gpu-dra-mps pod is running on this node; see `kubectl describe daemonset` in the driver's namespace"
    )]
    Unsupervised,
    #[error("the node does not show {0}, which its MPS daemon needs")]
    NoDevice(String),
    #[error(transparent)]
    Directory(#[from] mps::Error),
}

impl From<MpsError> for Error {
    fn from(cause: MpsError) -> Self {
        Self::Daemon(cause.into())
    }
}

pub struct Daemons<'a>(pub &'a Context);

impl Daemons<'_> {
    /// Whether the claim's daemons are ready. A missing supervisor is not a final failure, because after a reboot its
    /// pod starts at the same time as the workload's.
    pub fn readiness(&self, record: &Record) -> Result<Readiness, MpsError> {
        for id in record.daemons().into_keys() {
            return Ok(match self.0.daemons.status(id)? {
                Status::Ready => continue,
                Status::Failed(message) => Readiness::Failing(MpsError::Failed(message).into()),
                Status::Unsupervised => Readiness::Failing(MpsError::Unsupervised.into()),
                _ => Readiness::Starting(MpsError::Slow.into()),
            });
        }
        Ok(Readiness::Ready)
    }

    /// Refuses to share a daemon across namespaces, because its clients share one `/dev/shm`. Claims that already hold
    /// the GPU are exempt, or each would wait for the other. The caller holds the locks of the record's GPUs.
    pub fn check_namespaces(&self, record: &Record) -> Result<(), Error> {
        for (id, members) in record.daemons() {
            let device = members[0].0;
            if self.0.policy.mps_across_namespaces
                || self.0.store.claims.holders(&device.uuid)?.contains(&record.uid)
            {
                continue;
            }
            let is_foreign =
                |other: &Record| other.namespace != record.namespace && other.daemons().contains_key(id);
            if let Some(other) = self.0.store.claims.records_on(&device.uuid)?.into_iter().find(is_foreign) {
                let holder = format!(
                    "with UID {} of another namespace, which would share its /dev/shm under MPS (see the Helm \
                     value mps.shareAcrossNamespaces)",
                    other.uid
                );
                return Err(store::Error::Held {
                    device: device.name.clone(),
                    holder,
                    holder_uid: other.uid,
                }
                .into());
            }
        }
        Ok(())
    }

    /// Writes the spec of each daemon that the claim needs. The caller holds the locks of the record's GPUs.
    pub fn write_specs(&self, record: &Record, node: &NodeSnapshot) -> Result<(), MpsError> {
        for (id, members) in record.daemons() {
            let mut daemon = daemon(&members, node)?;
            // Keep an earlier volume of the same driver version: a change would restart the daemon under its clients.
            let version = format!("{}-", node.volume.manifest().driver_version);
            let is_of_this_driver = |earlier: &DaemonSpec| {
                earlier.volume.is_dir()
                    && earlier
                        .volume
                        .file_name()
                        .is_some_and(|name| name.to_string_lossy().starts_with(&version))
            };
            if let Some(earlier) = self.0.daemons.wanted(id)?.filter(is_of_this_driver) {
                (daemon.volume, daemon.shm_mib) = (earlier.volume, earlier.shm_mib);
            }
            self.0.daemons.want(id, &daemon)?;
        }
        Ok(())
    }

    /// Stops a released claim's daemons, unless another claim uses them. This works without the NVIDIA driver.
    pub fn stop_daemons(&self, record: &Record) -> Result<(), Error> {
        for (id, members) in record.daemons() {
            let others = self.0.store.claims.records_on(&members[0].0.uuid)?;
            let may_use_it = |other: &Record| other.salvaged || other.daemons().contains_key(id);
            if !others
                .iter()
                .any(|other| may_use_it(other) && !self.0.store.pending_releases.contains(&other.uid))
            {
                self.stop_daemon(id)?;
            }
        }
        Ok(())
    }

    /// Stops the daemons that no record refers to, for example because a record was lost.
    pub fn stop_unused(&self) -> Result<(), Error> {
        for id in self.unused(self.0.daemons.ids().map_err(MpsError::from)?)? {
            // Check again under lock, because a prepare may need the daemon by now. Lock only the daemon's own GPUs,
            // since another GPU may be hung.
            let locks = self.gpus_of_daemon(&id)?.into_iter().map(|gpu| self.0.store.claims.lock_gpu(&gpu));
            let _locks = locks.collect::<Result<Vec<_>, _>>()?;
            for id in self.unused([id].into())? {
                // A stuck daemon must not block the rest of the sweep.
                self.stop_daemon(&id).unwrap_or_else(|error| tracing::warn!("{error}"));
            }
        }
        Ok(())
    }

    /// The `ids` that no claim uses. An unreadable or salvaged record may use any daemon, so then none is unused.
    fn unused(&self, mut ids: BTreeSet<String>) -> Result<BTreeSet<String>, Error> {
        if !ids.is_empty() {
            for record in
                self.0.store.claims.uids()?.iter().filter_map(|uid| self.0.store.claims.read(uid).transpose())
            {
                let record = record.ok().filter(|record| !record.salvaged);
                ids.retain(|id| record.as_ref().is_some_and(|r| !r.daemons().contains_key(id.as_str())));
            }
        }
        Ok(ids)
    }

    /// The daemon's GPUs, in locking order. A daemon spec does not name a partition's parent GPU, so a daemon with a
    /// partition gets all GPUs.
    fn gpus_of_daemon(&self, id: &str) -> Result<BTreeSet<String>, Error> {
        let served = self.0.daemons.wanted(id).map_err(MpsError::from)?.map(|daemon| daemon.devices);
        Ok(match served.filter(|devices| devices.iter().all(|device| device.uuid.starts_with("GPU-"))) {
            Some(devices) => devices.into_iter().map(|device| device.uuid).collect(),
            None => self.0.store.claims.indexed_gpus()?.into_iter().collect(),
        })
    }

    fn stop_daemon(&self, id: &str) -> Result<(), MpsError> {
        // Waiting blocks the GPU's other claims, so a stuck daemon gets the long timeout only the first time.
        let limit = if let Ok(None) = self.0.daemons.wanted(id) { RECHECK_LIMIT } else { QUIT_LIMIT };
        self.0.daemons.withdraw(id)?;
        Ok(self.0.daemons.wait_until_gone(id, limit)?)
    }
}

fn daemon(members: &[(&HeldDevice, &HeldMps)], node: &NodeSnapshot) -> Result<DaemonSpec, MpsError> {
    let (mut devices, mut nodes) =
        (BTreeMap::new(), edits::only_nodes(node, &node.device_nodes.control).device_nodes);
    for (device, mps) in members {
        let missing = || MpsError::NoDevice(device.name.clone());
        devices
            .insert(device.own_uuid().ok_or_else(missing)?, mps.memory_limit_mib.filter(|_| !mps.is_share));
        nodes.extend(edits::held(node, device).ok_or_else(missing)?.device_nodes);
        nodes.extend(device.made_nodes().iter().cloned());
    }
    // Leave out the graphics nodes: they may come and go, and any change to the spec restarts the daemon.
    nodes.retain(|node| !node.path.starts_with("/dev/dri") && !node.path.ends_with("nvidia-modeset"));
    // A different order would restart it too, as would a duplicate node from a claim with two shares.
    nodes.sort_by(|a, b| a.path.cmp(&b.path));
    nodes.dedup_by(|a, b| a.path == b.path);
    let for_the_supervisor = |node: cdi::DeviceNode| {
        Some(mps::DeviceNode {
            path: node.path,
            major: node.major.try_into().ok()?,
            minor: node.minor.try_into().ok()?,
        })
    };
    let (mps, memory) = (members[0].1, rustix::system::sysinfo());
    Ok(DaemonSpec {
        volume: node.volume.path().into(),
        devices: devices
            .into_iter()
            .map(|(uuid, memory_limit_mib)| mps::Device { uuid: uuid.into(), memory_limit_mib })
            .collect(),
        thread_percentage: mps.thread_percentage.filter(|_| !mps.is_share),
        multi_user: mps.multi_user,
        // Use half of the host's memory, which is the default size of the host's own `/dev/shm`.
        shm_mib: NonZeroU64::new((memory.totalram * u64::from(memory.mem_unit)) >> 21)
            .unwrap_or(NonZeroU64::MIN),
        nodes: nodes.into_iter().filter_map(for_the_supervisor).collect(),
    })
}
