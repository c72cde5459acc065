//! The base CDI spec. The runtime reads it whenever a container starts or restarts.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use cdi::{Device, Spec, SpecDir};
use driver_volume::Stamp;
use model::devices::{Allocatable, Kind};
use model::record::{HeldDevice, Record};
use store::Store;

use super::edits;
use super::grants::{self, GrantHook};
use super::names::{self, PARENT, in_base_spec};
use crate::snapshot::NodeSnapshot;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    File(#[from] cdi::FileError),
    #[error("the node no longer shows {0}; the plugin's log says why")]
    Vanished(String),
}

/// The spec's devices: each GPU both whole and as a parent of partitions, whatever its current MIG mode, and the
/// partitions that were not created for a claim.
fn present(node: &NodeSnapshot) -> Vec<Device> {
    let gpus = node.inventory.gpus.iter();
    let partitions =
        node.catalogue().present().filter(|candidate| matches!(candidate.kind, Kind::Existing(_)));
    let allocatable = gpus.clone().map(|gpu| Allocatable { gpu, kind: Kind::Whole }).chain(partitions);
    let device = |candidate: Allocatable<'_>| {
        Some(Device::new(
            candidate.gpu.uuid.clone() + &candidate.suffix(),
            edits::device(node, &candidate).ok()?,
        ))
    };
    let parents = gpus
        .filter(|gpu| gpu.mig.supported)
        .map(|gpu| Device::new(gpu.uuid.clone() + PARENT, edits::parent(node, gpu)));
    allocatable.filter_map(device).chain(parents).collect()
}

pub struct BaseSpec {
    specs: SpecDir,
    store: Store,
    hook: GrantHook,
    /// The snapshot that the file was last written for, and the file's stamp after that write.
    written: Mutex<Option<(Arc<NodeSnapshot>, Stamp)>>,
}

impl BaseSpec {
    pub fn new(specs: SpecDir, store: Store, hook: GrantHook) -> Self {
        Self { specs, store, hook, written: Mutex::default() }
    }

    /// Updates the file for `node`, or for a later snapshot if it has already seen one. If the file is up to date, this
    /// costs only a lock and one `stat`.
    pub fn sync(&self, node: &Arc<NodeSnapshot>) -> Result<(), Error> {
        self.update(node).map(drop)
    }

    /// Like [`Self::sync`], but also checks that the file has a claim's devices. The claim was planned from `node`.
    /// Every writer keeps the devices once the record exists, but a later scan may have dropped one before that.
    pub fn sync_for(&self, record: &Record, node: &Arc<NodeSnapshot>) -> Result<(), Error> {
        if self.update(node)? == node.scanned_at {
            return Ok(());
        }
        let devices = self
            .specs
            .read(&names::base_file(self.store.driver))?
            .map(|spec| spec.devices)
            .unwrap_or_default();
        let is_gone = |held: &&HeldDevice| {
            held.kind.is_for_cuda()
                && held.adopted_ids.is_empty()
                && devices.iter().all(|d| d.name != in_base_spec(held))
        };
        record.devices.iter().find(is_gone).map_or(Ok(()), |gone| Err(Error::Vanished(gone.name.clone())))
    }

    /// Updates the file, and returns the start time of the scan that it now reflects.
    fn update(&self, node: &Arc<NodeSnapshot>) -> Result<Instant, Error> {
        let _lock = self.store.locks.base_spec()?;
        let mut written = self.written.lock().unwrap_or_else(PoisonError::into_inner);
        let node = &match &*written {
            Some((last, file)) if last.scanned_at >= node.scanned_at && file.is_current() => {
                return Ok(last.scanned_at);
            }
            Some((last, _)) if last.scanned_at >= node.scanned_at => last.clone(),
            _ => node.clone(),
        };

        let name = names::base_file(self.store.driver);
        let mut devices = present(node);
        devices.extend(self.adopted(node));
        devices.extend(self.still_held(&name, &devices)?);
        if devices.is_empty() {
            self.specs.remove(&name)?;
        } else {
            self.specs.write(
                &name,
                &self.hook.apply(Spec::new(
                    names::base_kind(self.store.driver),
                    edits::driver(node),
                    devices,
                )),
            )?;
        }
        *written = Some((node.clone(), self.stamp()));
        Ok(node.scanned_at)
    }

    /// Adds or removes the file's grant hooks, and changes nothing else.
    pub fn refresh_hooks(&self) -> Result<(), Error> {
        let _lock = self.store.locks.base_spec()?;
        Ok(self.hook.refresh(&self.specs, &names::base_file(self.store.driver))?)
    }

    /// The major and minor numbers of a held device's nodes in the file. A partition that is not in the file gets those
    /// of its parent GPU.
    pub fn numbers_of(&self, held: &HeldDevice) -> Result<Vec<device_cgroup::Device>, Error> {
        let devices = self
            .specs
            .read(&names::base_file(self.store.driver))?
            .map(|spec| spec.devices)
            .unwrap_or_default();
        let named = |name: String| devices.iter().find(|device| device.name == name);
        let found = named(in_base_spec(held)).or_else(|| named(held.uuid.clone() + PARENT));
        Ok(found.into_iter().flat_map(|device| grants::numbers(&device.container_edits)).collect())
    }

    /// The file's current stamp, with which later changes can be detected.
    pub fn stamp(&self) -> Stamp {
        let mut stamp = Stamp::default();
        self.specs.path(&names::base_file(self.store.driver)).into_iter().for_each(|path| stamp.add(path));
        stamp
    }

    /// Entries for claims adopted from the Go driver up to v25.8. Those releases had a base spec of the same CDI kind,
    /// and the kubelet still has their IDs.
    fn adopted(&self, node: &NodeSnapshot) -> Vec<Device> {
        let records =
            self.store.takeover.adopted().into_iter().filter_map(|uid| self.store.claims.read(&uid).ok()?);
        let mut held: Vec<_> = records.flat_map(|record| record.devices).collect();
        held.retain(|device| {
            device.adopted_ids.contains(&names::older_go_driver_id(self.store.driver, &device.name))
        });
        let by_name: BTreeMap<_, _> = held.iter().map(|device| (&device.name, device)).collect();
        by_name
            .into_iter()
            .filter_map(|(name, device)| Some(Device::new(name, edits::held(node, device)?)))
            .collect()
    }

    /// The devices that the scan no longer shows, but whose CDI IDs the kubelet still has for a claim.
    fn still_held(&self, name: &str, present: &[Device]) -> Result<Vec<Device>, Error> {
        let nodes = |device: &Device| -> Vec<_> {
            device.container_edits.device_nodes.iter().map(|node| (node.major, node.minor)).collect()
        };
        let taken: HashSet<_> = present.iter().flat_map(nodes).collect();
        let mut gone = self.specs.read(name).ok().flatten().map(|spec| spec.devices).unwrap_or_default();
        // Drop a device whose numbers now belong to another GPU, or its claim would get that GPU.
        gone.retain(|old| {
            present.iter().all(|new| new.name != old.name) && nodes(old).iter().all(|n| !taken.contains(n))
        });
        if !gone.is_empty() {
            let records = self
                .store
                .claims
                .uids()?
                .into_iter()
                .map(|uid| self.store.claims.read(&uid))
                .collect::<Vec<_>>();
            gone.retain(|old| {
                records.iter().any(|record| match record {
                    Ok(record) => record.iter().any(|record| {
                        record.salvaged || record.devices.iter().any(|held| in_base_spec(held) == old.name)
                    }),
                    Err(_unreadable) => true,
                })
            });
        }
        Ok(gone)
    }
}
