//! Converts one of the Go driver's claims into a record. Nothing here changes the node.

use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use model::DriverName;
use model::devices::{Allocatable, Kind, is_on};
use model::record::{DeviceKind, HeldDevice, HeldPartition, OnDemand, Pod, Record, Stage};
use node::NodeSnapshot;
use node::specs::{edits, names};
use nvidia::Gpu;

use super::checkpoint::{Claim, Prepared};

/// Returns `None` for a claim with nothing to keep or to undo.
pub fn record(
    driver: DriverName,
    uid: &str,
    claim: &Claim,
    boot_id: &str,
    node: &NodeSnapshot,
    on_demand: bool,
) -> Option<Record> {
    let results = driver.results_in(claim.status.allocation.as_ref()?.devices.as_ref()?);
    let adoption = Adoption { driver, uid, node, on_demand, is_this_boot: boot_id == node.boot_id };
    let adopt =
        |result: &DeviceRequestAllocationResult| adoption.device(result, claim.prepared(&result.device));
    let devices: Vec<_> = results.map(adopt).collect();
    let is_understood = devices.iter().all(Result::is_ok) && !claim.uses_mps_or_vfio();

    let mut record = Record::new(
        uid,
        boot_id,
        devices.into_iter().map(|device| device.unwrap_or_else(|whole| *whole)).collect(),
    );
    if record.needs_set_up() {
        record.driver_load.clone_from(&node.driver_load);
    }
    (record.namespace, record.name) = (claim.namespace.clone(), claim.name.clone());
    let pods = claim.status.reserved_for.iter().flatten().filter(|user| user.resource == "pods");
    record.pods = pods.map(|pod| Pod { name: pod.name.clone(), uid: pod.uid.clone() }).collect();
    // The kubelet will repeat an unfinished prepare, so a record is needed only to own a partition that it left behind.
    if record.devices.iter().all(|device| claim.prepared(&device.name).is_none()) {
        return Some(record).filter(|record| is_understood && record.has_something_to_undo());
    }
    record.withheld = !is_understood;
    Some(record)
}

struct Adoption<'a> {
    driver: DriverName,
    uid: &'a str,
    node: &'a NodeSnapshot,
    on_demand: bool,
    is_this_boot: bool,
}

impl Adoption<'_> {
    /// Converts one allocated device. If the device is not understood, the error is a fallback that holds its whole
    /// GPU.
    fn device(
        &self,
        result: &DeviceRequestAllocationResult,
        prepared: Option<&Prepared>,
    ) -> Result<HeldDevice, Box<HeldDevice>> {
        let (name, gpu) = (&result.device, self.gpu_of(&result.device, prepared));
        let recorded =
            prepared.and_then(|prepared| prepared.info.parent_uuid.as_ref().or(prepared.info.uuid.as_ref()));
        let uuid = gpu.map(|gpu| &gpu.uuid).or(recorded).unwrap_or(name);
        let mut held = HeldDevice {
            request: result.request.clone(),
            name: name.clone(),
            // The UUID becomes a directory name, so restrict its length and characters.
            uuid: uuid.chars().take(64).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect(),
            admin_access: result.admin_access.unwrap_or(false),
            share_id: result.share_id.clone(),
            adopted_ids: prepared.and_then(|prepared| prepared.device.cdi_ids.clone()).unwrap_or_default(),
            ..Default::default()
        };
        if name.contains("-mig-") {
            held.kind = gpu
                .and_then(|gpu| self.partition(gpu, &held, prepared))
                .map_or(DeviceKind::Gpu, DeviceKind::Mig);
        }
        let known_ids = names::go_driver_ids(self.driver, self.uid, name);
        let is_understood = held.adopted_ids.iter().all(|id| known_ids.contains(id))
            && (recorded.is_some() || gpu.is_some())
            && name.contains("-mig-") == held.kind.partition().is_some();
        if is_understood { Ok(held) } else { Err(held.into()) }
    }

    fn gpu_of(&self, name: &str, prepared: Option<&Prepared>) -> Option<&Gpu> {
        let mut gpus = self.node.inventory.gpus.iter();
        let Some(Prepared { info, .. }) = prepared else { return gpus.find(|gpu| is_on(name, gpu)) };
        let address = info.pci_address.as_ref().and_then(|address| address.parse().ok());
        gpus.find(|gpu| {
            let mut own = gpu.partitions.iter().map(|partition| &partition.compute.uuid).chain([&gpu.uuid]);
            own.any(|uuid| [&info.uuid, &info.parent_uuid].contains(&&Some(uuid.clone())))
                || address.is_some() && address == gpu.pci_address
        })
    }

    fn partition(&self, gpu: &Gpu, held: &HeldDevice, prepared: Option<&Prepared>) -> Option<HeldPartition> {
        let own_uuid = prepared.and_then(|prepared| prepared.info.uuid.as_deref());
        let is_match = |candidate: &Allocatable<'_>| {
            candidate.suffix() == held.suffix() || own_uuid.is_some() && candidate.uuid() == own_uuid
        };
        let existing = gpu.partitions.iter().map(Kind::Existing);
        let possible =
            gpu.mig.profiles.iter().flat_map(|p| p.placements.iter().map(move |at| Kind::OnDemand(p, *at)));
        let candidate = existing.chain(possible).map(|kind| Allocatable { gpu, kind }).find(is_match)?;
        let (profile, placement) = candidate.shape()?;

        // Go driver releases that record a partition by its own UUID could not create partitions.
        let is_made_for_it = self.on_demand && own_uuid.is_none() && !held.admin_access;
        let stage = match candidate.kind {
            _ if !self.is_this_boot => Stage::Absent,
            Kind::Existing(made) => Stage::Made {
                instance_id: made.instance_id,
                uuid: made.compute.uuid.clone(),
                nodes: edits::capability_nodes(self.node, made).ok()?,
            },
            _ if gpu.mig.instance_at(profile.id, placement).is_some() => Stage::Filling,
            _ => Stage::Absent,
        };
        Some(HeldPartition {
            placement,
            uuid: candidate.uuid().filter(|_| !is_made_for_it).map(String::from),
            shared_compute: None,
            on_demand: is_made_for_it.then_some(OnDemand { profile_id: profile.id, stage }),
            unknown: Default::default(),
        })
    }
}
