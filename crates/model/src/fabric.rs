//! The partitions that Fabric Manager supports.

use std::collections::{BTreeMap, BTreeSet};

use nvidia::PciAddress;
use nvidia::nvfm::FabricPartition;
use serde::{Deserialize, Serialize};

/// The last list that Fabric Manager gave. It is stored, so that the attributes outlast Fabric Manager's restart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FabricPartitions {
    pub partitions: Vec<Partition>,
    /// The module IDs that Fabric Manager itself has given for PCI addresses.
    pub module_ids: BTreeMap<PciAddress, u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    pub id: u32,
    /// The module IDs of its GPUs.
    pub modules: BTreeSet<u32>,
}

impl FabricPartitions {
    pub fn of(listed: &[FabricPartition]) -> Self {
        let partition = |own: &FabricPartition| Partition {
            id: own.id,
            modules: own.gpus.iter().map(|(id, _)| *id).collect(),
        };
        let gpus = listed.iter().flat_map(|partition| &partition.gpus);
        Self {
            partitions: listed.iter().map(partition).collect(),
            module_ids: gpus.filter_map(|(id, address)| Some(((*address)?, *id))).collect(),
        }
    }

    /// The ID of the partition that has exactly these GPUs.
    pub fn with_exactly(&self, modules: &BTreeSet<u32>) -> Option<u32> {
        self.partitions.iter().find(|partition| partition.modules == *modules).map(|partition| partition.id)
    }

    /// For each size, the ID of the first partition of that size which has this GPU.
    pub fn by_size(&self, module: u32) -> BTreeMap<usize, u32> {
        let own = self.partitions.iter().rev().filter(|partition| partition.modules.contains(&module));
        own.map(|partition| (partition.modules.len(), partition.id)).collect()
    }
}
