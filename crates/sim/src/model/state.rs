//! Everything that can change on a simulated node, in one text file that every call reads afresh.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;

use super::event::Event;
use super::fabric::{Fabric, Phase};
use super::fabric_manager::FabricManager;
use super::mig::Mig;
use super::pci::{Iommu, NVIDIA, Pci};
use super::power::Power;
use super::profile::Profile;
use super::sharing::{MpsFaults, Nvlink, Process, Settings};
pub use super::uuid::uuid_of;

/// Holds the state file, below the node's root.
pub const DIRECTORY: &str = "gpu-sim";
/// The file that each NVML client keeps locked.
pub const CLIENTS: &str = "gpu-sim/clients";
/// The file that has a line for each call which has begun to hang.
pub const HANGING: &str = "gpu-sim/hanging";
/// The file that has a line for each write to sysfs and each change of a fabric partition.
pub const JOURNAL: &str = "gpu-sim/journal";
/// Holds an empty file for each GPU that a process has opened, named by its index.
pub const OPENED: &str = "gpu-sim/opened";
/// Holds a file for each GPU, named by its index, that each process which has the GPU open keeps locked.
pub const HOLDERS: &str = "gpu-sim/holders";
/// The same, locked during a slow MIG change.
pub const CHANGING: &str = "gpu-sim/changing";

/// A node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    /// Tells this node from every other.
    pub id: String,
    /// Changes with each boot.
    pub boot_id: String,
    /// The version of the driver's files.
    pub installed: String,
    /// The version of the loaded kernel module.
    pub loaded: Option<String>,
    /// Whether `nvidia-uvm` is loaded too.
    pub uvm_loaded: bool,
    /// Other loaded modules that have device nodes, such as `gdrdrv`.
    pub extra_modules: Vec<String>,
    /// How slow its GPUs are.
    pub latency: Latency,
    /// Its NVLink fabric.
    pub fabric: Fabric,
    /// Its Fabric Manager, if it has NVSwitches that one partitions.
    pub fabric_manager: Option<FabricManager>,
    /// Its IOMMU.
    pub iommu: Iommu,
    /// The links between its GPUs.
    pub nvlink: Nvlink,
    /// What is wrong with its MPS programs.
    pub mps: MpsFaults,
    /// By NVML index.
    pub gpus: Vec<Gpu>,
    /// Calls that misbehave.
    pub faults: Vec<Fault>,
    /// The events of this load of the driver, oldest first.
    pub events: Vec<Event>,
}

/// The time that real GPUs take, in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    /// To open a GPU that no process has open, as without persistence mode. A process opens one at a time.
    pub wake_ms: u32,
    /// For each MIG change. Every other call about that GPU waits meanwhile.
    pub mig_ms: u32,
}

/// A card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// Its model.
    pub profile: &'static Profile,
    /// With its `GPU-` prefix.
    pub uuid: String,
    /// The `N` of `/dev/nvidiaN`.
    pub minor: u32,
    /// Its PCI domain.
    pub domain: u32,
    /// Its PCI bus.
    pub bus: u32,
    /// Its device number on that bus.
    pub slot: u32,
    /// Its functions and their drivers.
    pub pci: Pci,
    /// Its PCIe root and NUMA node, where they are not those of the usual board.
    pub topology: Option<(String, i32)>,
    /// Its registration with the fabric, where that differs from the node's.
    pub fabric_phase: Option<Phase>,
    /// Whether it fell off that bus.
    pub lost: bool,
    /// Whether it did so before the driver took it, so that only the bus shows it.
    pub unlisted: bool,
    /// NVML's field 230.
    pub recovery_action: u32,
    /// Whether a process runs on it as a whole.
    pub busy: bool,
    /// Whether a row of its memory waits for a reset to be remapped.
    pub remap_pending: bool,
    /// Whether a row could not be remapped, which no reset mends.
    pub remap_failed: bool,
    /// Its compute mode and time slice.
    pub settings: Settings,
    /// Its load.
    pub processes: Vec<Process>,
    /// The processes that draw on it, such as a display server.
    pub graphics_processes: Vec<Process>,
    /// Memory that is in use by no process.
    pub leaked_mib: u32,
    /// Its power limit and locked clocks.
    pub power: Power,
    /// The hard memory limit in bytes of each cgroup, by the cgroup's directory.
    pub memory_limits: BTreeMap<String, u64>,
    /// Whether `nvidia-persistenced` keeps it open.
    pub persistence: bool,
    /// Whether a reset leaves its recovery action as it is.
    pub outlasts_resets: bool,
    /// How often `nvidia-smi` has reset it.
    pub resets: u32,
    /// Its partitions.
    pub mig: Mig,
}

impl Gpu {
    /// A healthy, idle card on bus 0.
    pub fn new(profile: &'static Profile, uuid: String, minor: u32) -> Self {
        Self {
            profile,
            uuid,
            minor,
            domain: 0,
            bus: 0,
            slot: 0,
            pci: Pci::default(),
            topology: None,
            fabric_phase: None,
            lost: false,
            unlisted: false,
            recovery_action: 0,
            busy: false,
            remap_pending: false,
            remap_failed: false,
            settings: Settings::default(),
            processes: Vec::new(),
            graphics_processes: Vec::new(),
            leaked_mib: 0,
            power: Power::default(),
            memory_limits: BTreeMap::new(),
            persistence: false,
            outlasts_resets: false,
            resets: 0,
            mig: Mig::default(),
        }
    }

    /// Its address, as sysfs spells it.
    pub fn address(&self) -> String {
        self.address_of(0)
    }

    /// The address of one of its functions.
    pub fn address_of(&self, function: usize) -> String {
        format!("{:04x}:{:02x}:{:02x}.{function}", self.domain, self.bus, self.slot)
    }

    /// Whether NVIDIA's driver has it, if that is loaded.
    pub fn is_listed(&self) -> bool {
        !self.unlisted && self.pci.functions[0].driver.as_deref() == Some(NVIDIA)
    }
}

/// One NVML function that misbehaves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The function, without a `_v2` suffix: a fault applies to all its versions.
    pub call: String,
    /// What it does instead.
    pub effect: Effect,
    /// The index of the one GPU that is affected.
    pub gpu: Option<usize>,
}

/// A function's name without its version suffix.
pub fn unversioned(call: &str) -> &str {
    call.split('_').next().unwrap_or(call)
}

/// How a call misbehaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// `NVML_ERROR_NOT_SUPPORTED`.
    NotSupported,
    /// `NVML_ERROR_UNKNOWN`.
    Unknown,
    /// It does not return until the fault is lifted.
    Hang,
    /// It takes this many milliseconds longer.
    Delay(u32),
}

impl Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSupported => f.write_str("not-supported"),
            Self::Unknown => f.write_str("unknown"),
            Self::Hang => f.write_str("hang"),
            Self::Delay(milliseconds) => write!(f, "{milliseconds}ms"),
        }
    }
}

impl FromStr for Effect {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let delay = text.strip_suffix("ms").and_then(|number| number.parse().ok()).map(Self::Delay);
        let named = [Self::NotSupported, Self::Unknown, Self::Hang]
            .into_iter()
            .find(|effect| effect.to_string() == text);
        named.or(delay).ok_or("expected not-supported, unknown or hang, or a delay such as 1500ms")
    }
}

impl State {
    /// A node with this driver loaded and no GPU yet, wired as cards of the profile `like` are sold.
    pub fn new(id: String, driver: String, like: &str) -> Self {
        Self {
            boot_id: id.clone(),
            id,
            loaded: Some(driver.clone()),
            installed: driver,
            uvm_loaded: true,
            extra_modules: Vec::new(),
            latency: Latency::default(),
            fabric: Fabric::usual_for(like),
            fabric_manager: None,
            iommu: Iommu::Off,
            nvlink: Nvlink::usual_for(like),
            mps: MpsFaults::default(),
            gpus: Vec::new(),
            faults: Vec::new(),
            events: Vec::new(),
        }
    }

    /// The first number of the loaded driver's version.
    pub fn driver_branch(&self) -> Option<u32> {
        self.loaded.as_ref()?.split('.').next()?.parse().ok()
    }

    /// How far a GPU has come in registering with the fabric.
    pub fn fabric_phase(&self, gpu: usize) -> Phase {
        match self.gpus[gpu].fabric_phase.unwrap_or(self.fabric.phase) {
            Phase::Ready if self.awaits_a_partition(gpu) => Phase::Starting,
            phase => phase,
        }
    }
}
