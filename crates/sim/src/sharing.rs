//! What others do to a shared GPU.

use crate::model::sharing::{COMPUTE_MODES, Process, Settings, TIME_SLICES};
use crate::{Error, Node};

impl Node {
    /// A GPU's settings now.
    pub fn settings(&self, gpu: usize) -> Result<Settings, Error> {
        self.check_gpu(gpu)?;
        Ok(self.state()?.gpus[gpu].settings)
    }

    /// Sets a GPU's compute mode by its name, such as `exclusive_process`.
    pub fn set_compute_mode(&self, gpu: usize, name: &str) -> Result<(), Error> {
        self.check_gpu(gpu)?;
        let mode = number_of(name, COMPUTE_MODES)?;
        self.update(|state| state.gpus[gpu].settings.compute_mode = mode)
    }

    /// Sets a GPU's time slice by its name, such as `long`.
    pub fn set_time_slice(&self, gpu: usize, name: &str) -> Result<(), Error> {
        self.check_gpu(gpu)?;
        let slice = number_of(name, TIME_SLICES)?;
        self.update(|state| state.gpus[gpu].settings.time_slice = slice)
    }

    /// Runs a process until a repair, in place of any other with its PID on that GPU.
    pub fn run(&self, gpu: usize, process: Process) -> Result<(), Error> {
        self.occupy(gpu, process.instance)?;
        self.update(|state| {
            state.gpus[gpu].processes.retain(|other| other.pid != process.pid);
            state.gpus[gpu].processes.push(process);
        })
    }

    /// Ends a process on a GPU, and leaves this much memory in use.
    pub fn exit(&self, gpu: usize, pid: u32, leaked_mib: u32) -> Result<(), Error> {
        self.update_gpu(gpu, |gpu| {
            gpu.processes.retain(|process| process.pid != pid);
            gpu.graphics_processes.retain(|process| process.pid != pid);
            gpu.leaked_mib = gpu.leaked_mib.saturating_add(leaked_mib);
            let runs_on = |instance| gpu.processes.iter().any(|process| process.instance == instance);
            gpu.busy &= runs_on(None);
            gpu.mig.instances.iter_mut().for_each(|(id, instance)| instance.busy &= runs_on(Some(*id)));
        })
    }

    /// Makes MPS control daemons fail to start with this message, until a repair.
    pub fn refuse_mps(&self, message: &str) -> Result<(), Error> {
        self.update(|state| state.mps.refusal = Some(message.replace(['\n', '\r'], " ")))
    }

    /// Makes the running MPS control daemons die.
    pub fn crash_mps(&self) -> Result<(), Error> {
        self.update(|state| state.mps.crashes = state.mps.crashes.wrapping_add(1))
    }
}

fn number_of(name: &str, names: [&str; 4]) -> Result<u32, Error> {
    let found = (0..).zip(names).find(|(_, known)| known.eq_ignore_ascii_case(name));
    let unknown = || Error::Refused(format!("no value {name:?}; there are {}", names.join(", ")));
    found.map(|(number, _)| number).ok_or_else(unknown)
}
