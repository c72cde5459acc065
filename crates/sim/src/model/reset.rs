//! What `nvidia-smi -r` refuses, and what a GPU loses by it.

use super::mig::Mig;
use super::power::Power;
use super::profile::VGPU_GUEST;
use super::sharing::{Nvlink, Settings};
use super::state::{Gpu, State};

/// The private call that stands for a reset. `gpu-sim fail` can make it fail, hang or take longer.
pub const CALL: &str = "nvmlSimReset";

/// Why the driver does not reset a set of GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A process or `nvidia-persistenced` has one of them open.
    InUse,
    /// One of them is a vGPU.
    NotSupported,
    /// Before Ampere, a GPU is reset only together with its NVLink peers.
    PeerLeftOut,
}

impl State {
    /// Resets all of these GPUs or none. The caller has checked that no other NVML client has them open.
    pub fn reset(&mut self, gpus: &[usize]) -> Result<(), Refusal> {
        for (index, gpu) in gpus.iter().map(|index| (*index, &self.gpus[*index])) {
            let is_peer = |other: &usize| match self.nvlink {
                Nvlink::None => false,
                Nvlink::Pairs => index ^ 1 == *other,
                Nvlink::All => true,
            };
            let mut peers = (0..self.gpus.len()).filter(is_peer);
            if gpu.profile.virtualization_mode == VGPU_GUEST {
                return Err(Refusal::NotSupported);
            } else if gpu.profile.compute_capability.0 < 8 && peers.any(|peer| !gpus.contains(&peer)) {
                return Err(Refusal::PeerLeftOut);
            } else if gpu.is_in_use() {
                return Err(Refusal::InUse);
            }
        }
        self.faults.retain(|fault| fault.call == CALL || fault.gpu.is_none_or(|gpu| !gpus.contains(&gpu)));
        gpus.iter().for_each(|index| self.gpus[*index].reset());
        Ok(())
    }
}

impl Gpu {
    /// Restores the defaults of all settings that a reset or a driver reload loses.
    fn forget_settings(&mut self) {
        (self.settings, self.power) = (Settings::default(), Power::default());
        self.memory_limits.clear();
    }

    /// Loses all that NVIDIA's driver keeps about the GPU. Only older cards store their MIG mode themselves.
    pub fn forget_the_driver(&mut self) {
        let enabled = self.mig.enabled && self.profile.mode_needs_reset();
        self.mig = Mig { enabled, pending: enabled, ..Mig::default() };
        self.forget_settings();
        self.persistence = false;
    }

    /// Resets the hardware, as both `nvidia-smi` and the PCI bus can.
    pub fn reset(&mut self) {
        self.forget_settings();
        self.mig.instances.clear();
        (self.mig.enabled, self.remap_pending, self.leaked_mib) = (self.mig.pending, false, 0);
        self.resets += 1;
        if !self.outlasts_resets {
            self.recovery_action = 0;
        }
    }

    /// Whether a process or `nvidia-persistenced` has it open, apart from NVML's clients.
    pub fn is_in_use(&self) -> bool {
        let has_process = !self.processes.is_empty() || !self.graphics_processes.is_empty();
        self.persistence
            || self.busy
            || has_process
            || self.mig.instances.values().any(|instance| instance.busy)
    }
}
