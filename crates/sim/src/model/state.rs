//! Everything that can change on a simulated node, in one text file that every call reads afresh.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::str::FromStr;

use super::fabric::Fabric;
use super::mig::{Instance, Mig};
use super::profile::Profile;
use super::sharing::{MpsFaults, Nvlink, Process, Settings};

/// Holds the state file, below the node's root.
pub const DIRECTORY: &str = "gpu-sim";
/// The file that each NVML client keeps locked.
pub const CLIENTS: &str = "gpu-sim/clients";
/// The file that names the call which hung last.
pub const HANGING: &str = "gpu-sim/hanging";
/// Holds an empty file for each GPU that a process has opened, named by its index.
pub const OPENED: &str = "gpu-sim/opened";

/// A node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    /// Tells this node from every other.
    pub id: String,
    /// The model of all its GPUs.
    pub profile: &'static Profile,
    /// Changes with each boot.
    pub boot_id: String,
    /// The version of the driver's files.
    pub installed: String,
    /// The version of the loaded kernel module.
    pub loaded: Option<String>,
    /// Whether `nvidia-uvm` is loaded too.
    pub uvm_loaded: bool,
    /// Its NVLink fabric.
    pub fabric: Fabric,
    /// The links between its GPUs.
    pub nvlink: Nvlink,
    /// What is wrong with its MPS programs.
    pub mps: MpsFaults,
    /// By NVML index.
    pub gpus: Vec<Gpu>,
    /// Calls that misbehave.
    pub faults: Vec<Fault>,
    /// The XIDs of this boot, oldest first.
    pub xids: Vec<Xid>,
}

/// An error that the driver has reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Xid {
    /// Its GPU's index.
    pub gpu: usize,
    /// Its number.
    pub code: u64,
    /// The GPU instance that it was traced to.
    pub instance: Option<u32>,
}

/// A card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// With its `GPU-` prefix.
    pub uuid: String,
    /// The `N` of `/dev/nvidiaN`.
    pub minor: u32,
    /// Its PCI bus.
    pub bus: u32,
    /// Whether it fell off that bus.
    pub lost: bool,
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
    /// Its partitions.
    pub mig: Mig,
}

impl Gpu {
    /// Its address, as sysfs spells it.
    pub fn address(&self) -> String {
        format!("0000:{:02x}:00.0", self.bus)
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
}

impl Effect {
    fn name(self) -> &'static str {
        ["not-supported", "unknown", "hang"][self as usize]
    }
}

impl FromStr for Effect {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let all = [Self::NotSupported, Self::Unknown, Self::Hang];
        all.into_iter().find(|effect| effect.name() == text).ok_or("expected not-supported, unknown or hang")
    }
}

impl State {
    /// Reads the state of the node at `root`.
    pub fn load(root: &Path) -> io::Result<Self> {
        Self::parse(&fs::read_to_string(root.join(DIRECTORY).join("state"))?)
            .ok_or_else(|| io::Error::other("its state file is damaged"))
    }

    /// Changes the state under a lock, and brings `/proc`, `/sys` and `/dev` into line.
    pub fn update<T>(root: &Path, change: impl FnOnce(&mut Self) -> T) -> io::Result<T> {
        let lock = File::open(root.join(DIRECTORY))?;
        lock.lock()?;
        let mut state = Self::load(root)?;
        let result = change(&mut state);
        state.save(root)?;
        Ok(result)
    }

    /// Makes this the state of the node at `root`.
    pub fn save(&self, root: &Path) -> io::Result<()> {
        super::tree::write(&root.join(DIRECTORY).join("state"), self.to_string().as_bytes())?;
        super::tree::write(&root.join(CLIENTS), b"")?;
        super::tree::publish(root, self)
    }

    /// The reverse of `to_string`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut lines = text.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        let ["node", id, profile, boot_id, installed, loaded, uvm_loaded] = lines.next()?[..] else {
            return None;
        };
        let mut state = Self {
            id: id.into(),
            profile: Profile::named(profile).ok()?,
            boot_id: boot_id.into(),
            installed: installed.into(),
            loaded: read_optional(loaded)?,
            uvm_loaded: uvm_loaded.parse().ok()?,
            fabric: Fabric::usual_for(profile),
            nvlink: Nvlink::usual_for(profile),
            mps: MpsFaults::default(),
            gpus: Vec::new(),
            faults: Vec::new(),
            xids: Vec::new(),
        };
        for line in lines {
            match line[..] {
                ["gpu", uuid, minor, bus, lost, busy, enabled, pending] => state.gpus.push(Gpu {
                    uuid: uuid.into(),
                    minor: minor.parse().ok()?,
                    bus: bus.parse().ok()?,
                    lost: lost.parse().ok()?,
                    busy: busy.parse().ok()?,
                    remap_pending: false,
                    remap_failed: false,
                    settings: Settings::default(),
                    processes: Vec::new(),
                    mig: Mig {
                        enabled: enabled.parse().ok()?,
                        pending: pending.parse().ok()?,
                        ..Mig::default()
                    },
                }),
                ["instance", id, shape, start, busy, ref computes @ ..] => {
                    let compute = |pair: &[&str]| Some((pair[0].parse().ok()?, pair.get(1)?.parse().ok()?));
                    let instance = Instance {
                        shape: Some(state.profile.shape(shape)?),
                        start: start.parse().ok()?,
                        computes: computes.chunks(2).map(compute).collect::<Option<_>>()?,
                        busy: busy.parse().ok()?,
                    };
                    state.gpus.last_mut()?.mig.instances.insert(id.parse().ok()?, instance);
                }
                ["fault", call, effect, gpu] => {
                    state.faults.push(Fault {
                        call: call.into(),
                        effect: effect.parse().ok()?,
                        gpu: read_optional(gpu)?,
                    });
                }
                ["fabric", phase, cluster, clique, channels] => {
                    let (phase, cluster) = (phase.parse().ok()?, cluster.parse().ok()?);
                    state.fabric = Fabric {
                        phase,
                        cluster,
                        clique: clique.parse().ok()?,
                        channels: channels.parse().ok()?,
                    };
                }
                ["remap", pending, failed] => {
                    let gpu = state.gpus.last_mut()?;
                    (gpu.remap_pending, gpu.remap_failed) = (pending.parse().ok()?, failed.parse().ok()?);
                }
                ["nvlink", wiring] => state.nvlink = wiring.parse().ok()?,
                ["mps-crashes", count] => state.mps.crashes = count.parse().ok()?,
                ["mps-refusal", ref words @ ..] => state.mps.refusal = Some(words.join(" ")),
                ["settings", mode, slice] => {
                    state.gpus.last_mut()?.settings =
                        Settings { compute_mode: mode.parse().ok()?, time_slice: slice.parse().ok()? };
                }
                ["process", pid, memory, utilization, instance] => {
                    state.gpus.last_mut()?.processes.push(Process {
                        pid: pid.parse().ok()?,
                        memory_mib: memory.parse().ok()?,
                        utilization: utilization.parse().ok()?,
                        instance: read_optional(instance)?,
                    })
                }
                ["xid", gpu, code, instance] => state.xids.push(Xid {
                    gpu: gpu.parse().ok()?,
                    code: code.parse().ok()?,
                    instance: read_optional(instance)?,
                }),
                _ => return None,
            }
        }
        Some(state)
    }
}

impl Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, profile, boot_id, installed, loaded, uvm_loaded, .. } = self;
        writeln!(
            f,
            "node {id} {} {boot_id} {installed} {} {uvm_loaded}",
            profile.name,
            show_optional(loaded)
        )?;
        let Fabric { phase, cluster, clique, channels } = self.fabric;
        writeln!(f, "fabric {} {cluster} {clique} {channels}", phase.name())?;
        writeln!(f, "nvlink {}\nmps-crashes {}", self.nvlink.name(), self.mps.crashes)?;
        self.mps.refusal.iter().try_for_each(|message| writeln!(f, "mps-refusal {message}"))?;
        for Gpu { uuid, minor, bus, lost, busy, remap_pending, remap_failed, settings, processes, mig } in
            &self.gpus
        {
            writeln!(f, "gpu {uuid} {minor} {bus} {lost} {busy} {} {}", mig.enabled, mig.pending)?;
            writeln!(f, "remap {remap_pending} {remap_failed}")?;
            writeln!(f, "settings {} {}", settings.compute_mode, settings.time_slice)?;
            for Process { pid, memory_mib, utilization, instance } in processes {
                writeln!(f, "process {pid} {memory_mib} {utilization} {}", show_optional(instance))?;
            }
            for (id, Instance { shape, start, computes, busy }) in &mig.instances {
                let computes: String =
                    computes.iter().map(|(id, slices)| format!(" {id} {slices}")).collect();
                writeln!(
                    f,
                    "instance {id} {} {start} {busy}{computes}",
                    shape.map_or("-", |shape| shape.name)
                )?;
            }
        }
        for Fault { call, effect, gpu } in &self.faults {
            writeln!(f, "fault {call} {} {}", effect.name(), show_optional(gpu))?;
        }
        self.xids
            .iter()
            .try_for_each(|xid| writeln!(f, "xid {} {} {}", xid.gpu, xid.code, show_optional(&xid.instance)))
    }
}

fn show_optional(value: &Option<impl Display>) -> String {
    value.as_ref().map_or("-".into(), ToString::to_string)
}

fn read_optional<T: FromStr>(word: &str) -> Option<Option<T>> {
    if word == "-" { Some(None) } else { word.parse().ok().map(Some) }
}

/// 128 bits, in the five groups of a UUID.
pub fn uuid_of(bits: [u64; 2]) -> String {
    let hex = format!("{:016x}{:016x}", bits[0], bits[1]);
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
