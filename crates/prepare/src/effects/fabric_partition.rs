//! Activates the Fabric Manager partition that has exactly a claim's whole GPUs.
//!
//! This effect comes first, so the partition is active before CUDA or a virtual machine starts, and is deactivated only
//! once the GPUs are back from VFIO.

use std::collections::BTreeSet;

use model::devices::Bus;
use model::fabric::FabricPartitions;
use model::plan::Draft;
use model::record::{HeldDevice, HeldFabric, Record};
use node::NodeSnapshot;
use nvidia::nvfm::{self, Request};

use super::effect::Effect;
use crate::context::Context;
use crate::error::{Error, Unusable};

pub struct FabricPartition;

impl Effect for FabricPartition {
    fn plan(&self, context: &Context, draft: &mut Draft<'_>) -> Result<(), Error> {
        if context.bus().fabric.is_some() && draft.devices.iter().any(HeldDevice::owns_nvlinks) {
            *draft.fabric = Some(HeldFabric::default());
        }
        Ok(())
    }

    fn apply(&self, context: &Context, record: &mut Record, _: &NodeSnapshot) -> Result<(), Error> {
        self.apply_without_driver(context, record)
    }

    fn apply_without_driver(&self, context: &Context, record: &mut Record) -> Result<(), Error> {
        let Some(held) = record.fabric.clone() else { return Ok(()) };
        let _lock = context.store.locks.fabric()?;
        let fabric = match Fabric::read(context) {
            Ok(Some(fabric)) => fabric,
            Ok(None) => return write(context, record, None),
            // A restarted kubelet prepares its running claims again, and their NVLinks don't need Fabric Manager.
            Err(_) if held.is_active => return Ok(()),
            Err(cause) => {
                return Err(Unusable::NotNow("the claim's fabric partition".into(), cause.to_string()).into());
            }
        };
        let id = match fabric.partition_of(record) {
            Ok(id) => id,
            // The Go driver has prepared the claim in this boot.
            Err(_) if held.is_active => return Ok(()),
            Err(cause) => return Err(Error::Refused(cause.into())),
        };
        let held = HeldFabric { partition: Some(id), ..held };
        if !fabric.active.contains(&id) {
            write(context, record, Some(HeldFabric { is_active: false, ..held.clone() }))?;
            fabric.activate(id)?;
        }
        write(context, record, Some(HeldFabric { is_active: true, ..held }))
    }

    fn needs_detach(&self, context: &Context, record: &Record) -> bool {
        record.salvaged && context.bus().fabric.is_some()
            || record.fabric.as_ref().is_some_and(|held| held.is_active || held.partition.is_some())
    }

    fn detach(&self, context: &Context, record: &Record) -> Result<(), Error> {
        if !self.needs_detach(context, record) {
            return Ok(());
        }
        let _lock = context.store.locks.fabric()?;
        let Some(fabric) = Fabric::read(context)? else { return Ok(()) };
        let id = match fabric.partition_of(record) {
            Ok(id) => id,
            // The Go driver activates nothing for GPUs that are no partition.
            Err(_) if modules(&context.bus(), &fabric.supported, record).is_ok() => return Ok(()),
            Err(cause) => return Err(Error::Daemon(cause.into())),
        };
        // Shares of the same GPUs have the same partition.
        let is_sharer = |other: &Record| other.uid != record.uid && fabric.partition_of(other) == Ok(id);
        if fabric.active.contains(&id) && !live_claims(context)?.iter().any(is_sharer) {
            ask(context, Request::Deactivate(id), &format!("deactivate fabric partition {id}"))?;
        }
        Ok(())
    }
}

/// Stores Fabric Manager's list, and gives it back the claims' partitions after its restart.
pub fn reconcile(context: &Context) -> Result<(), Error> {
    let _lock = context.store.locks.fabric()?;
    let Some(mut fabric) = Fabric::read(context)? else { return Ok(()) };
    let mut outcome = Ok(());
    for record in live_claims(context)?.into_iter().filter(|record| !record.salvaged) {
        if let Ok(id) = fabric.partition_of(&record)
            && !fabric.active.contains(&id)
        {
            let activated = fabric.activate(id).inspect(|()| {
                let message = format!(
                    "Fabric Manager had lost partition {id} of claim {}, which is active again. Restart the claim's \
                     pods if they use NVLink, and set FABRIC_MODE_RESTART=1 to keep partitions through a restart",
                    record.title()
                );
                context.events.warn("FabricPartitionLost", &message);
            });
            fabric.active.insert(id);
            outcome = outcome.and(activated);
        }
    }
    outcome
}

/// Fabric Manager's state. It is valid while the caller holds the fabric's lock.
struct Fabric<'a> {
    context: &'a Context,
    supported: FabricPartitions,
    active: BTreeSet<u32>,
}

impl<'a> Fabric<'a> {
    /// `None` if Fabric Manager runs without partitions.
    fn read(context: &'a Context) -> Result<Option<Self>, Error> {
        let (store, list) = (&context.store, || context.fabric_manager.ask(Request::List));
        let stored = store.fabric_partitions.read().ok().flatten().unwrap_or_default();
        let listed = match list() {
            Err(nvfm::Error::NotConfigured) => {
                let before = Self { context, supported: stored.clone(), active: BTreeSet::new() };
                // A Fabric Manager that is not in restart mode refuses this, and is only slow to start.
                let _ = context.fabric_manager.ask(Request::SetActivated(before.of_all_claims()?));
                list()
            }
            other => other,
        };
        let listed = match listed {
            Err(nvfm::Error::NotSupported) => None,
            other => Some(other.map_err(|cause| Error::Daemon(cause.into()))?),
        };
        let supported = FabricPartitions::of(listed.as_deref().unwrap_or_default());
        if supported != stored {
            store.fabric_partitions.write(&supported)?;
            store.changes.note();
        }
        let active = |listed: Vec<nvfm::FabricPartition>| {
            listed.iter().filter(|own| own.is_active).map(|own| own.id).collect()
        };
        Ok(listed.map(|listed| Self { context, supported, active: active(listed) }))
    }

    /// The partitions that the records call active. Fabric Manager takes down all others, so this fails if any is unknown.
    fn of_all_claims(&self) -> Result<Vec<u32>, Error> {
        let unknown = |record: &Record, cause| {
            Error::Daemon(
                format!("Fabric Manager waits for the end of claim {}: {cause}", record.title()).into(),
            )
        };
        let mut ids = BTreeSet::new();
        for record in active_claims(self.context)? {
            if record.fabric.as_ref().is_none_or(|held| held.partition.is_none()) {
                modules(&self.context.bus(), &self.supported, &record)
                    .map_err(|cause| unknown(&record, cause))?;
            }
            ids.extend(self.partition_of(&record));
        }
        Ok(ids.into_iter().collect())
    }

    fn partition_of(&self, record: &Record) -> Result<u32, String> {
        if let Some(id) = record.fabric.as_ref().and_then(|held| held.partition) {
            return Ok(id);
        }
        let modules = modules(&self.context.bus(), &self.supported, record)?;
        self.supported.with_exactly(&modules).ok_or_else(|| {
            let sizes = BTreeSet::from_iter(self.supported.partitions.iter().map(|own| own.modules.len()));
            format!(
                "no fabric partition has exactly the claim's GPUs, whose module IDs are {modules:?}. Ask for N of \
                 {sizes:?} GPUs, with the constraint matchAttribute: gpu.nvidia.com/partition<N>"
            )
        })
    }

    fn activate(&self, id: u32) -> Result<(), Error> {
        let modules = |id: u32| {
            self.supported.partitions.iter().filter(move |own| own.id == id).flat_map(|own| &own.modules)
        };
        match self.active.iter().find(|other| modules(**other).any(|module| modules(id).any(|own| own == module))) {
            Some(other) => Err(Error::Daemon(
                format!("fabric partition {id} overlaps the active partition {other}; end its claim, or deactivate it").into(),
            )),
            None => ask(self.context, Request::Activate(id), &format!("activate fabric partition {id}")),
        }
    }
}

fn modules(bus: &Bus, supported: &FabricPartitions, record: &Record) -> Result<BTreeSet<u32>, String> {
    let module = |device: &HeldDevice| {
        let gpu = device.kind.vfio().map_or(bus.gpu(&device.uuid), |vfio| bus.at(vfio.address));
        gpu.and_then(|gpu| gpu.module_id.or(supported.module_ids.get(&gpu.pci.address).copied())).ok_or(
            format!("the module ID of {} is unknown until NVIDIA's driver has had that GPU", device.name),
        )
    };
    record.devices.iter().filter(|device| device.owns_nvlinks()).map(module).collect()
}

/// The claims whose partition may have been activated in this boot, with those that have ended.
fn active_claims(context: &Context) -> Result<Vec<Record>, Error> {
    let (claims, boot_id) = (&context.store.claims, context.boot_id());
    let mut records: Vec<_> =
        claims.uids()?.iter().filter_map(|uid| claims.read(uid).transpose()).collect::<Result<_, _>>()?;
    records.retain(|record| {
        record.salvaged
            || record.boot_id == boot_id && record.fabric.as_ref().is_some_and(|held| held.is_active)
    });
    Ok(records)
}

fn live_claims(context: &Context) -> Result<Vec<Record>, Error> {
    let is_live = |record: &Record| !context.store.pending_releases.contains(&record.uid);
    Ok(active_claims(context)?.into_iter().filter(is_live).collect())
}

fn ask(context: &Context, request: Request, action: &str) -> Result<(), Error> {
    let answer = context.fabric_manager.ask(request);
    answer.map(drop).map_err(|cause| Error::Daemon(format!("cannot {action}: {cause}").into()))
}

fn write(context: &Context, record: &mut Record, fabric: Option<HeldFabric>) -> Result<(), Error> {
    record.fabric = fabric;
    Ok(context.store.claims.write(record)?)
}
