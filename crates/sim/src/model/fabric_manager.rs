//! Fabric Manager in the mode in which it has partitions.

use std::collections::BTreeSet;
use std::str::FromStr;

use super::state::State;

/// What Fabric Manager is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// It answers.
    Running,
    /// It does not run.
    Stopped,
    /// It has restarted with `FABRIC_MODE_RESTART=1`, and waits to be told the active partitions.
    Resuming,
    /// It runs with `FABRIC_MODE=0`.
    Unpartitioned,
}

impl Service {
    pub(super) fn name(self) -> &'static str {
        ["running", "stopped", "resuming", "unpartitioned"][self as usize]
    }
}

impl FromStr for Service {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let all = [Self::Running, Self::Stopped, Self::Resuming, Self::Unpartitioned];
        all.into_iter()
            .find(|own| own.name() == text)
            .ok_or("expected running, stopped, resuming or unpartitioned")
    }
}

/// A node's Fabric Manager.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FabricManager {
    /// What it is doing.
    pub service: Service,
    /// The IDs of the partitions that the NVSwitches have.
    pub active: BTreeSet<u32>,
}

/// A GPU's module ID. As on a real baseboard, the IDs are not in the order of the PCI addresses.
pub fn module_id(gpu: usize) -> u32 {
    u32::try_from(gpu / 8 * 8 + gpu * 5 % 8 + 1).unwrap_or_default()
}

impl State {
    /// Each partition's GPUs, by the partition's ID. Every aligned group of 8, 4, 2 and 1 modules is one.
    pub fn fabric_partitions(&self) -> Vec<Vec<usize>> {
        let mut gpus = Vec::from_iter(0..self.gpus.len());
        gpus.sort_by_key(|gpu| module_id(*gpu));
        [8, 4, 2, 1].iter().flat_map(|size| gpus.chunks_exact(*size)).map(Vec::from).collect()
    }

    /// Whether a GPU waits for the activation of a partition.
    pub(super) fn awaits_a_partition(&self, gpu: usize) -> bool {
        self.fabric_manager.as_ref().is_some_and(|FabricManager { service, active }| {
            let mut partitions = (0..).zip(self.fabric_partitions());
            *service != Service::Unpartitioned
                && !partitions.any(|(id, gpus)| active.contains(&id) && gpus.contains(&gpu))
        })
    }
}
