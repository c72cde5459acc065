//! Discovery, settings, NVLink groups, usage and the health monitor, through real workers on a simulated
//! node.

#![allow(clippy::unwrap_used)]

use std::path::PathBuf;
use std::time::Duration;

use driver_volume::{Search, Store, Volume};
use gpu_sim::model::fabric::Fabric;
use gpu_sim::model::state::{HANGING, OPENED, State};
use gpu_sim::{Effect, Hardware, Node, Nvlink, Process};
use nvidia::{
    ComputeMode, Deadlines, GpuUsage, HealthEvent, HealthMonitor, Inventory, Kernel, MigEditor, Nvml,
    NvmlError, PciAddress, PciDriver, PciGpu, SettingError, Settings, TimeSlice,
};

const LIMIT: Duration = Duration::from_secs(4);

#[test]
#[ignore = "is the other tests' NVML worker"]
fn worker() {
    if std::env::args().any(|argument| argument == "--exact") {
        nvidia::serve_worker().unwrap();
    }
}

struct Host {
    node: Node,
    nvml: Nvml,
    volume: Volume,
    uuids: Vec<String>,
    _root: tempfile::TempDir,
}

impl Host {
    fn new(gpus: u32, nvlink: Nvlink) -> Self {
        let root = tempfile::tempdir().unwrap();
        let hardware = Hardware { nvlink, ..Hardware::new("h100", gpus).unwrap() };
        let node = Node::create(&root.path().join("node"), &hardware).unwrap();
        let driver = Search::new(node.root()).find().unwrap();
        let volume = Store::open(root.path().join("volumes")).unwrap().build(&driver).unwrap();
        let arguments = ["--ignored", "--exact", "worker"].map(Into::into).into();
        let nvml =
            Nvml::new(std::env::current_exe().unwrap(), arguments, Deadlines { slow: LIMIT, query: LIMIT });
        let uuids = node.state().unwrap().gpus.into_iter().map(|gpu| gpu.uuid).collect();
        Self { node, nvml: nvml.locking_in(root.path()), volume, uuids, _root: root }
    }

    fn library(&self) -> PathBuf {
        self.volume.path().join("lib64/libnvidia-ml.so.1")
    }

    fn settings(&self, gpu: usize) -> Settings<'_> {
        Settings::new(&self.nvml, self.volume.path(), &self.uuids[gpu])
    }

    fn inventory(&self, nvml: &Nvml) -> Inventory {
        self.inventory_excluding(nvml, &[])
    }

    fn inventory_excluding(&self, nvml: &Nvml, excluded: &[PciAddress]) -> Inventory {
        let kernel = Kernel::new(self.node.root().join("proc"), self.node.root().join("sys"));
        Inventory::discover(nvml, &self.library(), &kernel, excluded).unwrap()
    }

    fn pci_device(&self, address: &str) -> PathBuf {
        self.node.root().join("sys/bus/pci/devices").join(address)
    }

    /// A monitor that has confirmed this inventory. Retries, because a monitor whose confirmation times out
    /// on a busy machine backs off.
    fn confirming_monitor(&self, inventory: &Inventory) -> HealthMonitor {
        let monitors =
            (0..20).map(|_| HealthMonitor::start(&self.nvml, &self.library(), &inventory.gpus).unwrap());
        monitors.filter_map(|mut monitor| monitor.confirms(inventory).then_some(monitor)).next().unwrap()
    }

    fn groups(&self, nvml: &Nvml) -> Vec<String> {
        let inventory = self.inventory(nvml);
        inventory.gpus.into_iter().map(|gpu| gpu.nvlink_group.unwrap_or_default()).collect()
    }
}

#[test]
fn a_gpu_bound_to_vfio_is_in_the_inventory_and_is_not_reported_as_missing() {
    let address = "0000:1b:00.0";
    for (name, driver, unlisted) in [
        ("vfio-pci", PciDriver::Vfio as fn(String) -> PciDriver, 0),
        ("nvgrace_gpu_vfio_pci", PciDriver::Vfio, 0),
        ("pci-stub", PciDriver::Other, 0),
        ("nouveau", PciDriver::Other, 1),
    ] {
        let host = Host::new(2, Nvlink::None);
        host.node.unlist(1).unwrap();
        let link = host.pci_device(address).join("driver");
        std::os::unix::fs::symlink(format!("../../../../bus/pci/drivers/{name}"), link).unwrap();

        let inventory = host.inventory(&host.nvml);
        let gpu = |address: &str, driver| PciGpu { address: address.parse().unwrap(), driver: Some(driver) };
        assert_eq!(
            inventory.bus,
            [gpu("0000:1a:00.0", PciDriver::Nvidia), gpu(address, driver(name.into()))]
        );
        assert_eq!(
            (inventory.gpus.len(), inventory.unlisted, inventory.problems.len()),
            (1, unlisted, unlisted)
        );
    }
}

#[test]
fn a_gpu_without_a_driver_is_in_the_inventory_and_is_reported_unless_excluded() {
    let host = Host::new(2, Nvlink::None);
    host.node.unlist(1).unwrap();
    let address = "0000:1b:00.0".parse().unwrap();

    let reported = host.inventory(&host.nvml);
    assert_eq!((&reported.bus[1], reported.unlisted), (&PciGpu { address, driver: None }, 1));
    assert!(
        matches!(&reported.problems[..], [only] if only.starts_with("the GPU at 0000:1b:00.0 is left out"))
    );
    let excluded = host.inventory_excluding(&host.nvml, &[address]);
    assert_eq!((excluded.bus, excluded.unlisted, excluded.problems), (reported.bus, 0, Vec::new()));
}

#[test]
fn a_gpu_that_nvml_shows_and_sysfs_lacks_still_counts() {
    let host = Host::new(2, Nvlink::None);
    std::fs::remove_file(host.pci_device("0000:1b:00.0")).unwrap();
    let inventory = host.inventory(&host.nvml);
    assert_eq!(
        (inventory.bus.len(), inventory.gpus.len(), inventory.listed, inventory.unlisted),
        (1, 2, 2, 0)
    );
    assert_eq!(inventory.problems, [""; 0]);
}

#[test]
fn settings_reach_one_gpu_and_last_until_a_reboot() {
    let host = Host::new(2, Nvlink::None);
    let read = |gpu| (host.settings(gpu).compute_mode().unwrap(), host.settings(gpu).time_slice().unwrap());
    let usual = (ComputeMode::Default, TimeSlice::Default);
    for (mode, slice, shown) in [
        (ComputeMode::Prohibited, TimeSlice::Short, "compute mode Prohibited, time slice Short"),
        (ComputeMode::Default, TimeSlice::Medium, "compute mode Default, time slice Medium"),
        (ComputeMode::ExclusiveProcess, TimeSlice::Long, "compute mode Exclusive_Process, time slice Long"),
    ] {
        host.settings(1).set_compute_mode(mode).unwrap();
        host.settings(1).set_time_slice(slice).unwrap();
        assert_eq!([read(0), read(1)], [usual, (mode, slice)]);
        assert_eq!(host.node.settings(1).unwrap().to_string(), shown);
    }
    host.node.reboot().unwrap();
    assert_eq!(read(1), usual);
}

#[test]
fn a_missing_setting_a_refusal_and_a_hang_are_told_apart() {
    let host = Host::new(1, Nvlink::None);
    let set_with = |effect| {
        host.node.fail("nvmlSimSetTimeSlice", effect, None).unwrap();
        host.settings(0).set_time_slice(TimeSlice::Long).unwrap_err()
    };
    assert!(matches!(set_with(Effect::NotSupported), SettingError::NotSupported(_)));
    let refusal = set_with(Effect::Unknown);
    assert!(
        matches!(&refusal, SettingError::Nvml(NvmlError::Refused(text)) if text.contains("GPU 0 : Unknown Error"))
    );
    assert_eq!(set_with(Effect::Hang), NvmlError::Hung(LIMIT).into());
    host.node.repair().unwrap();
    assert_eq!(host.settings(0).time_slice(), Ok(TimeSlice::Default));

    host.node.fail("nvmlDeviceSetComputeMode", Effect::NotSupported, None).unwrap();
    let outcome = host.settings(0).set_compute_mode(ComputeMode::ExclusiveProcess);
    assert!(matches!(outcome, Err(SettingError::NotSupported(_))));
}

#[test]
fn nvlink_groups_follow_the_wiring_and_omit_only_a_hung_gpu() {
    let (first, second) = ("nvlink-0000-1a-00-0", "nvlink-0000-22-00-0");
    for (nvlink, groups) in [(Nvlink::None, [""; 5]), (Nvlink::Pairs, [first, first, second, second, ""])] {
        let host = Host::new(5, nvlink);
        assert_eq!(host.groups(&host.nvml), groups);
    }
    let host = Host::new(4, Nvlink::All);
    host.node.lose(0).unwrap();
    host.node.fail("nvmlDeviceGetNvLinkState", Effect::Hang, Some(1)).unwrap();
    assert_eq!(host.groups(&host.nvml), ["", "nvswitch", "nvswitch"]);
}

#[test]
fn an_excluded_gpu_is_not_opened_for_its_links_or_its_usage() {
    let host = Host::new(3, Nvlink::All);
    let nvml = host.nvml.only_for(["0000:1b:00.0", "0000:22:00.0"].map(|at| at.parse().unwrap()).into());
    assert_eq!(host.groups(&nvml), ["nvswitch"; 2]);
    assert_eq!(GpuUsage::measure(&nvml, &host.library()).unwrap().len(), 2);
    assert_eq!(["0", "1"].map(|gpu| host.node.root().join(OPENED).join(gpu).exists()), [false, true]);
}

#[test]
fn usage_shows_each_process_on_its_device() {
    let host = Host::new(3, Nvlink::All);
    host.node.partition(1, "1g.10gb").unwrap();
    let instance = host.node.state().unwrap().gpus[1].mig.instances.keys().next().copied();
    for (gpu, pid, instance) in [(0, 8, None), (0, 7, None), (1, 9, instance)] {
        host.node.run(gpu, Process { pid, memory_mib: 100 * pid, utilization: 20, instance }).unwrap();
    }
    host.node.lose(2).unwrap();

    let answers = GpuUsage::measure(&host.nvml, &host.library()).unwrap();
    let [Ok(whole), Ok(split), Err(_)] = &answers[..] else { panic!("{answers:?}") };
    let processes = |gpu: &GpuUsage| {
        Vec::from_iter(
            gpu.processes.iter().flatten().map(|p| (p.pid, p.used_bytes.unwrap() >> 20, p.instance_id)),
        )
    };
    assert_eq!(processes(whole), [(7, 700, None), (8, 800, None)]);
    assert_eq!(
        (whole.memory.unwrap().used_bytes >> 20, whole.utilization.unwrap().compute_percent),
        (1500, 40)
    );
    assert_eq!((processes(split), split.utilization), (vec![(9, 900, instance)], None));
    let memory = split.partitions[0].memory.unwrap();
    assert_eq!((memory.used_bytes >> 20, memory.total_bytes >> 30), (900, 9));
}

#[test]
fn the_monitor_stops_confirming_an_inventory_when_a_mig_mode_or_the_fabric_changes() {
    let changes: [fn(&mut State); 3] = [
        |state| state.gpus[1].mig.pending = true,
        |state| state.gpus[1].mig.enabled = true,
        |state| state.fabric = Fabric::usual_for("gb200"),
    ];
    for change in changes {
        let host = Host::new(2, Nvlink::usual_for("h100"));
        let inventory = host.inventory(&host.nvml);
        let mut monitor = host.confirming_monitor(&inventory);
        host.node.update(change).unwrap();
        assert!(!monitor.confirms(&inventory));
    }
}

#[test]
fn a_hung_confirmation_fails_no_probe() {
    let host = Host::new(2, Nvlink::usual_for("h100"));
    let inventory = host.inventory(&host.nvml);
    let mut monitor = host.confirming_monitor(&inventory);
    host.node.fail("nvmlDeviceGetMigMode", Effect::Hang, Some(0)).unwrap();
    assert!(!monitor.confirms(&inventory));
    let probes = Vec::from_iter(
        inventory
            .gpus
            .iter()
            .map(|gpu| HealthEvent::Probe(gpu.uuid.clone(), Ok(Some(nvidia::RecoveryAction::NONE)))),
    );
    assert_eq!(monitor.events().unwrap(), probes);
}

#[test]
fn a_change_to_one_gpu_opens_no_other() {
    let host = Host::new(3, Nvlink::All);
    host.inventory(&host.nvml);
    std::fs::remove_dir_all(host.node.root().join(OPENED)).unwrap();
    MigEditor::new(&host.nvml, &host.library(), &host.uuids[1])
        .set_mode(true, nvidia::Effort { timeout: LIMIT, may_stop_health_monitor: false })
        .unwrap();
    host.settings(1).set_compute_mode(ComputeMode::Prohibited).unwrap();
    assert_eq!(
        ["0", "1", "2"].map(|gpu| host.node.root().join(OPENED).join(gpu).exists()),
        [false, true, false]
    );
}

/// Polls a monitor until it reports this XID, and returns the XID's placement.
fn wait_for_xid(monitor: &mut HealthMonitor, wanted: u64) -> Option<nvidia::Placement> {
    let mut events = (0..100).flat_map(|_| monitor.events().unwrap());
    let placement = |event| match event {
        HealthEvent::Xid { code, placement, .. } if code == wanted => Some(placement),
        _ => None,
    };
    events.find_map(placement).unwrap()
}

#[test]
fn an_xid_during_another_gpus_mig_mode_change_is_not_lost() {
    let host = Host::new(2, Nvlink::None);
    let mut monitor =
        HealthMonitor::start(&host.nvml, &host.library(), &host.inventory(&host.nvml).gpus).unwrap();
    monitor.events().unwrap();
    let (library, effort) =
        (host.library(), nvidia::Effort { timeout: 10 * LIMIT, may_stop_health_monitor: false });
    let mut editor = MigEditor::new(&host.nvml, &library, &host.uuids[0]);
    editor.read().unwrap();
    // The replacement monitor hangs at its start, after the first monitor has been preempted.
    host.node.fail("nvmlInitWithFlags", Effect::Hang, None).unwrap();
    std::thread::scope(|scope| {
        let switch = scope.spawn(|| editor.set_mode(true, effort));
        scope.spawn(|| {
            while !host.node.root().join(HANGING).exists() {
                std::thread::sleep(Duration::from_millis(5));
            }
            host.node.xid(1, 48).unwrap();
            std::thread::sleep(Duration::from_millis(300));
            host.node.update(|state| state.faults.clear()).unwrap();
        });
        wait_for_xid(&mut monitor, 48);
        switch.join().unwrap().unwrap();
    });
}

#[test]
fn a_placement_query_that_timed_out_is_not_repeated_for_the_next_xid() {
    let host = Host::new(1, Nvlink::None);
    let mut monitor =
        HealthMonitor::start(&host.nvml, &host.library(), &host.inventory(&host.nvml).gpus).unwrap();
    // The monitor does not know this instance, so only NVML can give its placement.
    host.node.partition(0, "7g.80gb").unwrap();
    host.node.fail("nvmlDeviceGetGpuInstanceById", Effect::Hang, None).unwrap();
    for code in [13, 31] {
        host.node.xid_in(0, Some(0), code).unwrap();
        assert_eq!(wait_for_xid(&mut monitor, code), None);
        host.node.repair().unwrap();
    }
}

#[test]
fn the_error_for_a_full_gpu_explains_nvmls_code() {
    let host = Host::new(1, Nvlink::None);
    host.node.partition(0, "7g.80gb").unwrap();
    let library = host.library();
    let refusal = MigEditor::new(&host.nvml, &library, &host.uuids[0])
        .create(19, nvidia::Placement { start: 0, size: 1 });
    assert!(refusal.unwrap_err().to_string().ends_with("too few free resources (NVML's code 23)"));
}
