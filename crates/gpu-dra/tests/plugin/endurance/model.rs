//! What a kubelet would know of a node's claims, and what must then hold on the node.

use std::ops::Range;

use serde_json::Value;
use testkit::{Claim, Device, Host, Pod, names_in, wait_until};

/// The last GPU has partitions that an operator made.
pub const OPERATORS_GPU: usize = 2;
pub const OPERATORS_LAYOUT: &str = "3g.40gb@0 3g.40gb@4";
/// What a GPU's file in `repairs` has during a reset.
pub const UNDER_WAY: &str = r#""restore":{"#;

#[derive(Clone, Debug)]
pub struct Hardware {
    pub name: String,
    pub gpu: usize,
    slices: Range<u32>,
    /// The partition as the simulator lists it. `None` for a whole GPU.
    partition: Option<String>,
}

impl Hardware {
    pub fn all() -> Vec<Self> {
        let part = |gpu, (profile, id, start, size): (&str, u32, u32, u32)| Self {
            name: format!("gpu-{gpu}-mig-{}-{id}-{start}", profile.replace('.', "")),
            gpu,
            slices: start..start + size,
            partition: Some(format!("{profile}@{start}")),
        };
        let halves = [("3g.40gb", 9, 0, 4), ("3g.40gb", 9, 4, 4)];
        let shapes = [
            ("1g.10gb", 19, 0, 1),
            ("1g.10gb", 19, 1, 1),
            ("1g.10gb", 19, 6, 1),
            ("2g.20gb", 14, 2, 2),
            halves[1],
        ];
        let whole = |gpu| Self { name: format!("gpu-{gpu}"), gpu, slices: 0..8, partition: None };
        let on_demand = (0..OPERATORS_GPU)
            .flat_map(|gpu| shapes.map(|shape| part(gpu, shape)).into_iter().chain([whole(gpu), whole(gpu)]));
        // Only one GPU, because two could come back with each other's minors, and so with each other's names.
        let vfio = Self { name: "gpu-vfio-0".into(), ..whole(0) };
        on_demand.chain([vfio.clone(), vfio]).chain(halves.map(|shape| part(OPERATORS_GPU, shape))).collect()
    }

    pub fn is_whole(&self) -> bool {
        self.partition.is_none() && !self.is_vfio()
    }

    pub fn is_vfio(&self) -> bool {
        self.name.contains("vfio")
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.gpu == other.gpu && self.slices.start < other.slices.end && other.slices.start < self.slices.end
    }
}

pub enum Phase {
    /// The kubelet has no answer yet, and will prepare or unprepare the claim.
    Starting,
    /// The claim's pod is running. The container edits are kept here once they have been seen.
    Running(#[expect(dead_code, reason = "it runs while it is kept")] Pod, Option<Value>),
    /// The kubelet has tried to unprepare the claim, and will try again.
    Stopping,
    /// The kubelet is done with the claim, or has forgotten it.
    Gone,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    None,
    TimeSlicing,
    Mps,
}

pub struct Workload {
    pub claim: Claim,
    pub hardware: Vec<Hardware>,
    pub sharing: Sharing,
    pub phase: Phase,
    /// The result of the first prepare, which the kubelet keeps.
    pub devices: Option<Vec<Device>>,
    /// How often its GPUs had been reset when its pod started.
    pub resets: u32,
}

impl Workload {
    pub fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running(..))
    }

    pub fn overlaps(&self, hardware: &[Hardware]) -> bool {
        self.hardware.iter().any(|ours| hardware.iter().any(|theirs| ours.overlaps(theirs)))
    }

    pub fn resets_now(&self, host: &Host) -> u32 {
        let gpus = host.sim().state().unwrap().gpus;
        self.hardware.iter().map(|device| gpus[device.gpu].resets).sum()
    }

    pub fn has_files(&self, files: &[String]) -> bool {
        files.iter().any(|file| file.contains(&self.claim.uid))
    }
}

pub fn check_no_device_has_two_owners(workloads: &[Workload]) {
    let running: Vec<_> = workloads.iter().filter(|workload| workload.is_running()).collect();
    for (at, workload) in running.iter().enumerate() {
        let conflicting = running[..at].iter().find(|other| other.overlaps(&workload.hardware));
        assert_eq!(
            conflicting.map(|conflicting| &conflicting.claim.name),
            None,
            "{} has its hardware too",
            workload.claim.name
        );
    }
}

/// Returns the first of a workload's partitions, settings and MPS daemons that the node does not have.
pub fn what_it_lacks(host: &Host, workload: &Workload) -> Option<String> {
    let state = host.sim().state().unwrap();
    let served = stored(host, "mps-daemons/wishes").concat();
    workload.hardware.iter().find_map(|device @ Hardware { name, gpu, slices, partition }| {
        if state.driver_of(*gpu, 0) != Some(if device.is_vfio() { "vfio-pci" } else { "nvidia" }) {
            return Some(format!("the driver of {name}"));
        }
        let gpu = &state.gpus[*gpu];
        let instance =
            gpu.mig.instances.iter().find(|(_, it)| it.start == slices.start && !it.computes.is_empty());
        let found = instance.map(|(_, it)| format!("{}@{}", it.shape.unwrap().name, it.start));
        let uuid = instance.map_or(gpu.uuid.clone(), |(id, _)| gpu_sim::model::mig::uuid(&gpu.uuid, *id, 0));
        let (is_sliced, is_exclusive) = (gpu.settings.time_slice != 0, gpu.settings.compute_mode != 0);
        let has_mps = workload.sharing == Sharing::Mps;
        if (gpu.mig.enabled, &found) != (partition.is_some(), partition) {
            Some(name.clone())
        } else if (is_sliced, is_exclusive)
            != (workload.sharing == Sharing::TimeSlicing, has_mps && partition.is_none())
        {
            Some(format!("the settings of {name}"))
        } else {
            (has_mps && !served.contains(&uuid)).then(|| format!("the MPS daemon of {name}"))
        }
    })
}

/// Checks that running pods' hardware is unchanged, and that a restarted container would get the same devices.
pub fn check_running_pods_keep_their_devices(
    host: &Host,
    workloads: &mut [Workload],
    specs_may_be_missing: bool,
) {
    for workload in workloads.iter_mut().filter(|workload| workload.is_running()) {
        assert_eq!(what_it_lacks(host, workload), None, "for {}", workload.claim.name);
        assert_eq!(
            workload.resets_now(host),
            workload.resets,
            "a GPU was reset under {}",
            workload.claim.name
        );
        let Phase::Running(_, first) = &mut workload.phase else { continue };
        match host.edits(workload.devices.as_ref().unwrap()) {
            Some(mut edits) => {
                // Ignore the `refuse` hook, which comes and goes with a fault.
                let mut hooks = edits["hooks"].as_array().cloned().unwrap_or_default();
                hooks.retain(|hook| hook["args"][1] != "refuse");
                edits["hooks"] = hooks.into();
                assert_eq!(first.get_or_insert(edits.clone()), &edits, "for {}", workload.claim.name)
            }
            None => assert!(specs_may_be_missing, "the IDs of {} don't resolve", workload.claim.name),
        }
    }
}

/// Each partition and each file is accounted for, and the operator's partitions are all there.
pub fn check_nothing_leaks(host: &Host, workloads: &[Workload]) {
    // Read the files first, since a release in the background removes the partition before the files.
    let (files, sim) = (host.claim_files(), host.sim());
    for (gpu, partition) in
        (0..OPERATORS_GPU).flat_map(|gpu| sim.partitions(gpu).unwrap().into_iter().map(move |p| (gpu, p)))
    {
        let is_it =
            |hardware: &Hardware| hardware.gpu == gpu && hardware.partition.as_ref() == Some(&partition);
        let is_recorded = workloads
            .iter()
            .any(|w| w.hardware.iter().any(is_it) && files.contains(&format!("{}.json", w.claim.uid)));
        assert!(is_recorded, "no record has {partition} on GPU {gpu}");
    }
    let is_bound = || host.state("vfio/0000:1a:00.0.json").exists();
    let (was_bound, drivers) = (is_bound(), crate::passthrough::drivers(host, 0));
    assert!(drivers == "nvidia" || was_bound || is_bound(), "nothing will give back a GPU on {drivers}");
    let is_in_reset = || is_stored(host, "repairs", &[UNDER_WAY]);
    let (was_in_reset, layout) = (is_in_reset(), sim.partitions(OPERATORS_GPU).unwrap().join(" "));
    assert!(layout == OPERATORS_LAYOUT || was_in_reset || is_in_reset(), "nothing will restore {layout:?}");
    let orphaned: Vec<_> =
        files.iter().filter(|file| !workloads.iter().any(|w| file.contains(&w.claim.uid))).collect();
    assert_eq!(orphaned, [&""; 0]);
}

/// The text of each file in one of the plugin's directories, without the half-written files that a kill leaves.
pub fn stored(host: &Host, directory: &str) -> Vec<String> {
    let read = |name| std::fs::read_to_string(host.state(directory).join(name)).unwrap_or_default();
    names_in(host.state(directory)).into_iter().filter(|name| !name.ends_with(".new")).map(read).collect()
}

/// Whether any file in one of the plugin's directories has all of these texts.
pub fn is_stored(host: &Host, directory: &str, texts: &[&str]) -> bool {
    stored(host, directory).iter().any(|file| texts.iter().all(|text| file.contains(text)))
}

/// Whether a GPU is back from VFIO, and the plugin has yet to check it.
pub fn awaits_checks_after_vfio(host: &Host) -> bool {
    is_stored(host, "vfio", &[r#""isUndone":true"#])
}

pub fn wait_until_the_node_is_as_new(host: &Host) {
    wait_until("the operator's partitions", || {
        host.sim().partitions(OPERATORS_GPU).unwrap().join(" ") == OPERATORS_LAYOUT
    });
    wait_until("the node to be as new", || {
        let is_whole = host.sim().state().unwrap().gpus[..OPERATORS_GPU]
            .iter()
            .all(|gpu| (&gpu.mig, gpu.settings) == (&Default::default(), Default::default()));
        let has_no_daemon =
            ["mps-daemons/wishes", "mps-daemons/run"].iter().all(|name| stored(host, name).is_empty());
        is_whole
            && has_no_daemon
            && crate::passthrough::drivers(host, 0) == "nvidia"
            && !awaits_checks_after_vfio(host)
            && host.claim_files().is_empty()
            && names_in(host.path("cdi")).iter().filter(|name| !name.ends_with(".tmp")).count() == 1
    });
}
