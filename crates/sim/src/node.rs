//! Making a node, and doing things to it.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use driver_volume::DriverVersion;

use crate::limits::MAX_GPUS;
use crate::model::events::KERNEL_LOG;
use crate::model::pci::{Iommu, NVIDIA};
use crate::model::sharing::Nvlink;
use crate::model::state::{self, Effect, Fault, Gpu, State};
use crate::{Error, Phase, Profile, install, recording, xids};

/// The driver that a node has unless told otherwise.
pub const DEFAULT_DRIVER: &str = "580.95.05";

const OWN_DIRECTORIES: [&str; 5] = ["dev", "etc", "proc", "sys", "usr"];

/// What a new node has.
#[derive(Clone, Debug)]
pub struct Hardware {
    /// The model of its GPUs.
    pub profile: &'static Profile,
    /// Each GPU's device minor, by NVML index.
    pub minors: Vec<u32>,
    /// The links between them.
    pub nvlink: Nvlink,
    /// The driver that is installed and loaded.
    pub driver_version: DriverVersion,
}

impl Hardware {
    /// `gpus` cards of a profile, with minors that equal their indexes, and the default driver.
    pub fn new(profile: &str, gpus: u32) -> Result<Self, Error> {
        if gpus > MAX_GPUS {
            return Err(Error::Refused(format!("a node has at most {MAX_GPUS} GPUs")));
        }
        let profile = Profile::named(profile).map_err(Error::Refused)?;
        Ok(Self {
            profile,
            minors: (0..gpus).collect(),
            nvlink: Nvlink::usual_for(profile.name),
            driver_version: DEFAULT_DRIVER.parse().map_err(Error::Refused)?,
        })
    }
}

/// A simulated node on disk.
#[derive(Clone, Debug)]
pub struct Node {
    root: PathBuf,
}

impl Node {
    /// Makes `root` a node. If it is one with these GPUs already, it keeps them, and their UUIDs.
    pub fn create(root: &Path, hardware: &Hardware) -> Result<Self, Error> {
        let gpu = |(index, minor): (u32, &u32)| Gpu {
            bus: 0x1a + index / 2 * 8 + index % 2,
            ..Gpu::new(hardware.profile, format!("GPU-{}", random_uuid()), *minor)
        };
        let mut new = State::new(random_uuid(), hardware.driver_version.to_string(), hardware.profile.name);
        new.gpus = (0..).zip(&hardware.minors).map(gpu).collect();
        // A GPU that has been on VFIO may have another minor now.
        let is_same = |old: &State| {
            let same_card = |(old_gpu, gpu): (&Gpu, &Gpu)| {
                old_gpu.profile == gpu.profile && (old_gpu.minor == gpu.minor || old.iommu != Iommu::Off)
            };
            old.installed == new.installed
                && old.gpus.len() == new.gpus.len()
                && old.gpus.iter().zip(&new.gpus).all(same_card)
        };
        let kept = State::load(root).ok().filter(is_same);
        Self::with_state(root, &State { nvlink: hardware.nvlink, ..kept.unwrap_or(new) })
    }

    /// Makes `root` the node that a file describes: the output of `nvidia-smi -q -x`, or of `gpu-dra doctor --bundle`.
    pub fn replay(root: &Path, file: &Path) -> Result<Self, Error> {
        let state = recording::read(file, random_uuid());
        Self::with_state(
            root,
            &state.map_err(|cause| Error::Refused(format!("{}: {cause}", file.display())))?,
        )
    }

    fn with_state(root: &Path, state: &State) -> Result<Self, Error> {
        let minors = Vec::from_iter(state.gpus.iter().filter(|gpu| gpu.is_listed()).map(|gpu| gpu.minor));
        if (0..minors.len()).any(|at| minors[at] >= MAX_GPUS || minors[..at].contains(&minors[at])) {
            return Err(Error::Refused(format!("the minors must differ, and be below {MAX_GPUS}")));
        }
        let node = Self { root: std::path::absolute(root).map_err(|cause| Error::Io(root.into(), cause))? };
        let is_in_use =
            |name: &&str| node.root.join(name).read_dir().is_ok_and(|mut entries| entries.next().is_some());
        if !node.root.join(state::DIRECTORY).is_dir()
            && let Some(name) = OWN_DIRECTORIES.into_iter().find(is_in_use)
        {
            return Err(Error::Refused(format!(
                "{} has a {name} of its own; give a new directory",
                root.display()
            )));
        }

        node.io(state.save(&node.root).and_then(|()| install::driver(&node.root, state)))?;
        Ok(node)
    }

    /// A node that exists.
    pub fn open(root: &Path) -> Result<Self, Error> {
        if !root.join(state::DIRECTORY).is_dir() {
            return Err(Error::Refused(format!(
                "{} is not a simulated node; run `gpu-sim create`",
                root.display()
            )));
        }
        Ok(Self { root: fs::canonicalize(root).map_err(|cause| Error::Io(root.into(), cause))? })
    }

    /// Its root directory.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Its state now.
    pub fn state(&self) -> Result<State, Error> {
        self.io(State::load(&self.root))
    }

    /// Changes its state in any way.
    pub fn update(&self, change: impl FnOnce(&mut State)) -> Result<(), Error> {
        self.io(State::update(&self.root, change))
    }

    /// Changes one GPU in any way.
    pub fn update_gpu(&self, gpu: usize, change: impl FnOnce(&mut Gpu)) -> Result<(), Error> {
        self.check_gpu(gpu)?;
        self.update(|state| change(&mut state.gpus[gpu]))
    }

    /// Raises an XID error on a GPU, which goes on answering.
    pub fn xid(&self, gpu: usize, code: u64) -> Result<(), Error> {
        self.xid_in(gpu, None, code)
    }

    /// The same, traced to one of its GPU instances.
    pub fn xid_in(&self, gpu: usize, instance: Option<u32>, code: u64) -> Result<(), Error> {
        self.check_instance(gpu, instance)?;
        self.try_update(|state| xids::raise(&self.root, state, gpu, instance, code))
    }

    /// Gives a GPU a row remap that is pending until a reset, or one that has failed for good.
    pub fn remap(&self, gpu: usize, failed: bool) -> Result<(), Error> {
        self.check_gpu(gpu)?;
        self.update(|state| (state.gpus[gpu].remap_pending, state.gpus[gpu].remap_failed) = (!failed, failed))
    }

    /// Gives one GPU another state on the fabric than the node's.
    pub fn set_fabric_phase(&self, gpu: usize, phase: Phase) -> Result<(), Error> {
        self.check_gpu(gpu)?;
        self.update(|state| state.gpus[gpu].fabric_phase = Some(phase))
    }

    /// Makes a GPU fall off the bus.
    pub fn lose(&self, gpu: usize) -> Result<(), Error> {
        self.check_gpu(gpu)?;
        self.try_update(|state| {
            state.gpus[gpu].lost = true;
            xids::raise(&self.root, state, gpu, None, xids::FELL_OFF_THE_BUS)
        })
    }

    /// The same, as if before the driver was loaded: NVML and `/proc` do not list the GPU.
    pub fn unlist(&self, gpu: usize) -> Result<(), Error> {
        self.check_gpu(gpu)?;
        self.update(|state| (state.gpus[gpu].lost, state.gpus[gpu].unlisted) = (true, true))
    }

    /// Makes an NVML or libnvfm function misbehave, for one GPU or for all.
    pub fn fail(&self, call: &str, effect: Effect, gpu: Option<usize>) -> Result<(), Error> {
        if !["nvml", "fm"].iter().any(|prefix| call.starts_with(prefix))
            || !call.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        {
            return Err(Error::Refused(format!(
                "{call:?} is not an NVML function's name, such as nvmlDeviceGetName"
            )));
        }
        gpu.map_or(Ok(()), |gpu| self.check_gpu(gpu))?;
        self.update(|state| state.faults.push(Fault { call: state::unversioned(call).into(), effect, gpu }))
    }

    /// Clears every fault and ends every process at once. Unlike `nvidia-smi -r`, it never refuses and loses nothing.
    pub fn repair(&self) -> Result<(), Error> {
        self.update(reset)
    }

    /// Starts a new boot, with no faults, no partitions, and the installed driver loaded.
    pub fn reboot(&self) -> Result<(), Error> {
        let _ = fs::remove_dir_all(self.root.join(crate::model::tree::CHANNEL_NODES));
        self.try_update(|state| {
            forget_the_driver(state);
            state.boot_id = random_uuid();
            state.gpus.iter_mut().for_each(|gpu| gpu.pci.boot());
            state.fabric_manager.iter_mut().for_each(|manager| manager.active.clear());
            let _ = fs::remove_file(self.root.join(KERNEL_LOG));
            load(&self.root, state)
        })
    }

    /// Unloads the kernel module. As with `rmmod`, that fails while a process has the driver open.
    pub fn unload(&self) -> Result<(), Error> {
        let clients = self.io(fs::File::open(self.root.join(state::CLIENTS)))?;
        clients.try_lock().map_err(|_| Error::Refused("the module is in use".into()))?;
        self.update(forget_the_driver)
    }

    /// Loads the installed driver, unless one is loaded.
    pub fn load(&self) -> Result<(), Error> {
        self.try_update(|state| load(&self.root, state))
    }

    /// Replaces the driver's files, as a package upgrade does. The loaded module stays until a reboot.
    pub fn install(&self, version: &DriverVersion) -> Result<(), Error> {
        self.update(|state| state.installed = version.to_string())?;
        self.io(install::driver(&self.root, &self.state()?))
    }

    pub(crate) fn check_gpu(&self, gpu: usize) -> Result<(), Error> {
        let count = self.state()?.gpus.len();
        if gpu < count {
            Ok(())
        } else {
            Err(Error::Refused(format!("no GPU {gpu}: the node has {count}, from 0")))
        }
    }

    pub(crate) fn check_instance(&self, gpu: usize, instance: Option<u32>) -> Result<(), Error> {
        self.check_gpu(gpu)?;
        let instances = self.state()?.gpus.swap_remove(gpu).mig.instances;
        match instance.filter(|id| !instances.contains_key(id)) {
            Some(id) => {
                Err(Error::Refused(format!("no GPU instance {id}; there are {:?}", instances.keys())))
            }
            None => Ok(()),
        }
    }

    fn try_update(&self, change: impl FnOnce(&mut State) -> io::Result<()>) -> Result<(), Error> {
        self.io(State::update(&self.root, change).flatten())
    }

    pub(crate) fn io<T>(&self, result: io::Result<T>) -> Result<T, Error> {
        result.map_err(|cause| Error::Io(self.root.clone(), cause))
    }
}

/// A pending MIG mode takes effect too.
fn reset(state: &mut State) {
    state.faults.clear();
    state.mps.refusal = None;
    for gpu in &mut state.gpus {
        (gpu.lost, gpu.busy, gpu.remap_pending) = (false, false, false);
        (gpu.unlisted, gpu.recovery_action) = (false, 0);
        (gpu.outlasts_resets, gpu.leaked_mib) = (false, 0);
        gpu.processes.clear();
        gpu.graphics_processes.clear();
        gpu.mig.enabled = gpu.mig.pending;
        gpu.mig.instances.values_mut().for_each(|instance| instance.busy = false);
    }
}

fn forget_the_driver(state: &mut State) {
    reset(state);
    state.gpus.iter_mut().for_each(Gpu::forget_the_driver);
    state.events.clear();
    state.extra_modules.clear();
    (state.loaded, state.uvm_loaded) = (None, false);
}

fn load(root: &Path, state: &mut State) -> io::Result<()> {
    state.uvm_loaded = true;
    if state.loaded.is_some() {
        return Ok(());
    }
    xids::log_driver_load(root, state.loaded.insert(state.installed.clone()))?;
    for gpu in 0..state.gpus.len() {
        if state.gpus[gpu].pci.functions[0].driver.is_none() {
            state.bind(gpu, 0, NVIDIA);
        }
    }
    Ok(())
}

fn random_uuid() -> String {
    state::uuid_of([(); 2].map(|()| RandomState::new().hash_one(())))
}
