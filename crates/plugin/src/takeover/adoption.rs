//! Converts one of the Go driver's claims into a record. Nothing here changes the node.

use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use model::DriverName;
use model::devices::{Allocatable, Bus, Catalogue, Kind, is_on, is_vfio};
use model::record::{
    DeviceKind, HeldDevice, HeldFabric, HeldPartition, HeldVfio, OnDemand, Pod, Record, Stage,
};
use node::NodeSnapshot;
use node::specs::{edits, names};
use node::vfio::container_nodes;
use nvidia::{Gpu, Inventory, Kernel};

use super::checkpoint::{Claim, Prepared};

/// The scan from which claims are adopted.
pub struct Hardware<'a> {
    /// `None` if NVIDIA's driver has no GPU.
    pub node: Option<&'a NodeSnapshot>,
    pub bus: &'a Bus,
    pub kernel: &'a Kernel,
}

impl Hardware<'_> {
    pub fn inventory(&self) -> &Inventory {
        self.node.map_or_else(Catalogue::default, NodeSnapshot::catalogue).inventory
    }

    pub fn boot_id(&self) -> String {
        self.kernel.boot_id().unwrap_or_default()
    }

    pub fn driver_load(&self) -> String {
        self.node.map(|node| node.driver_load.clone()).unwrap_or_default()
    }
}

/// Returns `None` for a claim with nothing to keep or to undo.
pub fn record(
    driver: DriverName,
    uid: &str,
    claim: &Claim,
    boot_id: &str,
    node: &Hardware<'_>,
    on_demand: bool,
) -> Option<Record> {
    let allocation = claim.status.allocation.as_ref()?.devices.as_ref()?;
    let configs =
        api::entries(driver.0, allocation.config.as_deref().unwrap_or_default()).unwrap_or_default();
    let (results, is_this_boot) = (driver.results_in(allocation), boot_id == node.boot_id());
    let adoption = Adoption { driver, uid, node, on_demand, is_this_boot, configs };
    let adopt =
        |result: &DeviceRequestAllocationResult| adoption.device(result, claim.prepared(&result.device));
    let devices: Vec<_> = results.map(adopt).collect();
    let is_understood = devices.iter().all(Result::is_ok) && !claim.uses_mps();

    let mut record = Record::new(
        uid,
        boot_id,
        devices.into_iter().map(|device| device.unwrap_or_else(|whole| *whole)).collect(),
    );
    if record.needs_set_up() {
        record.driver_load = node.driver_load();
    }
    if node.bus.fabric.is_some() && record.devices.iter().any(HeldDevice::owns_nvlinks) {
        record.fabric = Some(HeldFabric { is_active: is_this_boot, ..Default::default() });
    }
    (record.namespace, record.name) = (claim.namespace.clone(), claim.name.clone());
    let pods = claim.status.reserved_for.iter().flatten().filter(|user| user.resource == "pods");
    record.pods = pods.map(|pod| Pod { name: pod.name.clone(), uid: pod.uid.clone() }).collect();
    // The kubelet will repeat an unfinished prepare, so a record is needed only to own what it has left behind.
    if record.devices.iter().all(|device| claim.prepared(&device.name).is_none()) {
        return Some(record).filter(|record| {
            is_understood && (record.has_something_to_undo() || record.vfio().next().is_some())
        });
    }
    record.withheld = !is_understood;
    Some(record)
}

struct Adoption<'a> {
    driver: DriverName,
    uid: &'a str,
    node: &'a Hardware<'a>,
    configs: Vec<api::Entry>,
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
        if let Some((uuid, vfio)) = is_vfio(name).then(|| self.vfio(result, prepared)).flatten() {
            (held.uuid, held.kind) = (uuid, DeviceKind::Vfio(vfio));
        } else if name.contains("-mig-") {
            held.kind = gpu
                .and_then(|gpu| self.partition(gpu, &held, prepared))
                .map_or(DeviceKind::Gpu, DeviceKind::Mig);
        }
        let known_ids = names::go_driver_ids(self.driver, self.uid, name);
        let is_understood = held.adopted_ids.iter().all(|id| known_ids.contains(id))
            && (recorded.is_some() || gpu.is_some() || is_vfio(name))
            && is_vfio(name) == held.kind.vfio().is_some()
            && name.contains("-mig-") == held.kind.partition().is_some();
        if is_understood { Ok(held) } else { Err(held.into()) }
    }

    /// Also returns the UUID under which the GPU is held.
    fn vfio(
        &self,
        result: &DeviceRequestAllocationResult,
        prepared: Option<&Prepared>,
    ) -> Option<(String, HeldVfio)> {
        let bus = self.node.bus;
        // An unfinished prepare has no address, and neither has a checkpoint of v25.12.
        let gpu = match prepared.and_then(|prepared| prepared.info.pci_address.as_ref()) {
            Some(address) => bus.at(address.parse().ok()?)?,
            None => bus.gpus.iter().find(|gpu| gpu.name == result.device)?,
        };
        let config = match api::winner(&self.configs, &result.request, api::DeviceType::Vfio) {
            Ok(Some(api::Entry { config: api::Config::VfioDevice(config), .. })) => *config,
            _ => Default::default(),
        };
        let mut held = HeldVfio::new(gpu.pci.address, config);
        let group = gpu.pci.group.as_ref().filter(|_| self.is_this_boot && prepared.is_some());
        held.nodes =
            group.and_then(|group| container_nodes(self.node.kernel, group, &held).ok()).unwrap_or_default();
        Some((gpu.uuid.clone(), held))
    }

    fn gpu_of(&self, name: &str, prepared: Option<&Prepared>) -> Option<&Gpu> {
        let mut gpus = self.node.inventory().gpus.iter();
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
                nodes: edits::capability_nodes(self.node.node?, made).ok()?,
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
