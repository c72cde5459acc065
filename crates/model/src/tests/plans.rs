//! A plan holds the hardware that the allocation names, and keeps it when a reboot changes the names.

use kubelet_plugin::{Allocation, ClaimRef};
use nvidia::{
    Capability, ComputeInstance, Gpu, GpuInstance, Inventory, Mig, MigProfile, Partition, PciDetails,
    Placement, TimeSlice,
};
use serde_json::{Value, json};

use super::{address, gpu, inventory};
use crate::DriverName;
use crate::devices::{Bus, BusGpu, Catalogue, vfio_uuid};
use crate::plan::{Planner, Refusal};
use crate::record::{HeldDevice, Record};

struct Node {
    inventory: Inventory,
    bus: Bus,
    boot_id: &'static str,
}

impl Node {
    /// `gpu-0` is whole, and `gpu-1` has a partition on the first of its two slices.
    fn new() -> Self {
        Self {
            inventory: inventory([gpu(0), partitioned(1, "MIG-first")]),
            bus: Bus { gpus: (0..2).map(on_bus).collect(), offers_vfio: true, ..Default::default() },
            boot_id: "boot",
        }
    }

    /// The request `long` asks for a long time slice, and the request `short` for a short one.
    fn plan(&self, results: &[Value], earlier: Option<&Record>) -> Result<Record, Refusal> {
        let catalogue = Catalogue { inventory: &self.inventory, bus: &self.bus, ..Default::default() };
        let planner = Planner {
            driver: DriverName("d"),
            node_name: "node",
            boot_id: self.boot_id,
            catalogue,
            on_demand: true,
        };
        let devices = serde_json::from_value(json!({"results": results})).unwrap();
        let (claim, allocation) =
            (ClaimRef::new("n", "c", "u").unwrap(), Allocation { devices, ..Default::default() });
        planner.plan(&claim, &allocation, earlier.cloned(), |draft| {
            for device in draft.devices.iter_mut() {
                device.time_slice = [("long", TimeSlice::Long), ("short", TimeSlice::Short)]
                    .into_iter()
                    .find_map(|(request, slice)| (device.request == request).then_some(slice));
            }
            Ok(())
        })
    }

    fn device(&self, name: &str, earlier: Option<&Record>) -> Result<HeldDevice, Refusal> {
        self.plan(&[result(name)], earlier).map(|mut record| record.devices.remove(0))
    }
}

fn partitioned(minor: u32, uuid: &str) -> Gpu {
    let placements = Vec::from_iter((0..2).map(|start| Placement { start, size: 1 }));
    let (placement, resources) = (placements[0], Default::default());
    let profile =
        MigProfile { name: "1g".into(), index: 0, id: 19, slices: 1, max_count: 2, resources, placements };
    let compute = ComputeInstance { id: 0, uuid: uuid.into(), slices: 1, multiprocessors: 1 };
    let instances = vec![GpuInstance { id: 1, profile_id: 19, placement, computes: vec![compute.clone()] }];
    let capabilities = [1, 2].map(|minor| Capability { minor, mode: 0 });
    Gpu {
        mig: Mig {
            supported: true,
            enabled: true,
            profiles: vec![profile.clone()],
            instances,
            ..Default::default()
        },
        partitions: vec![Partition { profile, placement, instance_id: 1, compute, capabilities }],
        ..gpu(minor)
    }
}

fn on_bus(minor: u32) -> BusGpu {
    let pci = PciDetails {
        address: address(minor),
        driver: None,
        device_id: 0,
        pcie_root: None,
        numa_node: None,
        addressable_bytes: 0,
        group: None,
        virtual_functions: 0,
        is_off_the_bus: false,
    };
    let (name, uuid) = (format!("gpu-vfio-{minor}"), format!("GPU-{minor}"));
    BusGpu { name, pci, uuid, module_id: None, obstacle: None, is_passed_through: false, is_withheld: false }
}

fn result(device: &str) -> Value {
    json!({"request": "r", "driver": "d", "pool": "node", "device": device})
}

fn with(mut result: Value, field: &str, value: impl Into<Value>) -> Value {
    result[field] = value.into();
    result
}

#[test]
fn each_kind_of_device_is_held_under_its_own_gpu_and_placement() {
    let node = Node::new();
    for (name, uuid, start, own_uuid, is_on_demand) in [
        ("gpu-0", "GPU-0", None, Some("GPU-0"), false),
        ("gpu-1-mig-1g-19-0", "GPU-1", Some(0), Some("MIG-first"), false),
        ("gpu-1-mig-1g-19-1", "GPU-1", Some(1), None, true),
        ("gpu-vfio-1", "GPU-1", None, None, false),
        ("imex-channel-7", "imex-channel-7", None, None, false),
    ] {
        let held = node.device(name, None).unwrap();
        assert_eq!((held.name.as_str(), held.uuid.as_str(), held.own_uuid()), (name, uuid, own_uuid));
        assert_eq!(
            (held.location().placement.map(|at| at.start), held.on_demand().is_some()),
            (start, is_on_demand)
        );
    }
    let shared = with(with(result("gpu-0"), "adminAccess", true), "shareID", "s");
    let held = node.plan(&[shared], None).unwrap().devices.remove(0);
    assert_eq!((held.admin_access, held.share_id.as_deref()), (true, Some("s")));
}

#[test]
fn a_device_of_another_node_or_one_that_the_gpu_cannot_be_now_is_refused() {
    let mut node = Node::new();
    assert!(matches!(
        node.plan(&[with(result("gpu-0"), "pool", "other")], None),
        Err(Refusal::OtherNode { .. })
    ));
    assert!(matches!(node.device("gpu-1", None), Err(Refusal::UnknownDevice { .. })));
    assert!(node.plan(&[with(result("gpu-vfio-0"), "adminAccess", true)], None).is_err());
    node.bus.offers_vfio = false;
    assert!(matches!(node.device("gpu-vfio-0", None), Err(Refusal::NoPassthrough(..))));
}

#[test]
fn a_claim_whose_own_devices_conflict_is_refused() {
    let node = Node::new();
    let share = |request| with(with(result("gpu-0"), "shareID", request), "request", request);
    assert!(matches!(node.plan(&[share("long"), share("short")], None), Err(Refusal::Disagreement(..))));
    assert!(matches!(node.plan(&["gpu-0", "gpu-vfio-0"].map(result), None), Err(Refusal::NoPassthrough(..))));
    for agreeing in [[share("long"), share("r")], ["gpu-0", "gpu-vfio-1"].map(result)] {
        assert!(node.plan(&agreeing, None).is_ok());
    }
    assert!(node.plan(&["gpu-1-mig-1g-19-0", "gpu-1-mig-1g-19-1"].map(result), None).is_ok());
}

#[test]
fn a_prepared_claim_keeps_its_hardware_or_is_refused() {
    let mut node = Node::new();
    let [whole, partition] =
        ["gpu-0", "gpu-1-mig-1g-19-0"].map(|name| node.plan(&[result(name)], None).unwrap());
    assert_eq!(node.device("gpu-vfio-0", Some(&whole)), Err(Refusal::Reallocated));
    let mut withheld = whole.clone();
    withheld.withheld = true;
    assert!(node.device("gpu-0", Some(&withheld)).is_ok());

    node.boot_id = "later";
    node.inventory =
        inventory([Gpu { minor: 1, ..gpu(0) }, Gpu { minor: 0, ..partitioned(1, "MIG-second") }]);
    assert_eq!(node.device("gpu-0", Some(&withheld)), Err(Refusal::Withheld));
    assert_eq!(node.device("gpu-0", Some(&whole)).unwrap().uuid, "GPU-0");
    assert_eq!(node.device("gpu-1-mig-1g-19-0", Some(&partition)).unwrap().own_uuid(), Some("MIG-second"));

    node.inventory = inventory([partitioned(0, "MIG-third"), gpu(1)]);
    for earlier in [whole, partition] {
        assert!(matches!(
            node.device(&earlier.devices[0].name, Some(&earlier)),
            Err(Refusal::DeviceGone { .. })
        ));
    }
}

#[test]
fn only_an_adopted_claim_finds_its_partition_under_another_name_and_then_only_by_its_uuid() {
    let node = Node::new();
    let mut earlier = node.plan(&[result("gpu-1-mig-1g-19-0")], None).unwrap();
    earlier.devices[0].name = "gpu-1-mig-19-0-1".into();
    assert!(node.device("gpu-1-mig-19-0-1", Some(&earlier)).is_err());
    earlier.devices[0].adopted_ids = vec!["id".into()];
    assert!(node.device("gpu-1-mig-19-0-1", Some(&earlier)).is_ok());

    let recreated = Node { inventory: inventory([partitioned(1, "MIG-second")]), ..node };
    assert!(recreated.device("gpu-1-mig-19-0-1", Some(&earlier)).is_err());
}

#[test]
fn a_vfio_claim_follows_its_card_and_takes_no_other_at_the_same_address() {
    let mut node = Node::new();
    let known = node.plan(&[result("gpu-vfio-0")], None).unwrap();
    node.bus.gpus[0].uuid = vfio_uuid(address(0));
    let by_address = node.plan(&[result("gpu-vfio-0")], None).unwrap();

    node.bus.gpus[0].uuid = "GPU-new".into();
    assert_eq!(node.device("gpu-vfio-0", Some(&by_address)).unwrap().uuid, "GPU-new");
    assert!(matches!(node.device("gpu-vfio-0", Some(&known)), Err(Refusal::DeviceGone { .. })));
    node.bus.gpus[1].uuid = "GPU-0".into();
    assert_eq!(node.device("gpu-vfio-0", Some(&known)).unwrap().kind.vfio().unwrap().address, address(1));
}
