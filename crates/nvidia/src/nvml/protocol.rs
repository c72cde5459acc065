//! The messages between a program and its NVML worker, as lines of JSON. Both ends are the same binary, so
//! the format needs no version.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::types::{
    ComputeMode, Memory, Mig, PartitionUsage, Placement, PowerChange, ProcessUsage, Remap, Utilization,
};

/// A request or its answer. Answers come in any order.
#[derive(Serialize, Deserialize)]
pub(crate) struct Numbered<T> {
    pub(crate) id: u64,
    pub(crate) body: T,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Loads and initialises the library. Answered by [`SystemFacts`]. With `only`, the worker opens just the
    /// GPUs at these addresses, and an index is a position in that list.
    Start { library: PathBuf, only: Option<Vec<String>> },
    /// Runs these one after the other, on one thread. Answered by a list of their results.
    Batch(Vec<Request>),
    /// Answered by [`GpuFacts`].
    Describe(GpuId),
    /// Answered by [`FabricFacts`], or by `None` for a card that has no fabric.
    Fabric { index: u32 },
    /// Answered by a [`Mig`] with only its mode.
    MigMode { index: u32 },
    /// Answered by [`LinkFacts`].
    Links { index: u32 },
    /// Whether two GPUs reach each other over NVLink. Answered by a `bool`.
    AreLinked { index: u32, peer: u32 },
    /// Answered by [`UsageFacts`].
    Usage { index: u32 },
    /// Answered by the [`ComputeMode`] afterwards, or by `None` for a card that has none.
    ComputeMode { gpu: String, set: Option<ComputeMode> },
    /// Answered by whether persistence mode is on afterwards, or by `None` for a card that has none.
    Persistence { gpu: String, set: Option<bool> },
    /// Answered by [`PowerRanges`](crate::PowerRanges).
    PowerRanges { gpu: String },
    /// Answered by `true`, or by `None` if the card does not support the change.
    ChangePower { gpu: String, change: PowerChange },
    /// Limits a cgroup's memory on the GPU. Answered by the limit that the driver then reports, or by `None` if the
    /// driver has no such limit.
    LimitMemory { gpu: String, cgroup: PathBuf, bytes: u64 },
    /// Answered by a `bool`.
    IsBusy { gpu: String },
    /// Answered by a [`ModeChange`].
    SetMode { gpu: String, enabled: bool },
    /// Answered by `()`.
    Change { gpu: String, change: MigChange },
    /// Checks that the GPU's firmware responds. Answered by an optional
    /// [`RecoveryAction`](crate::RecoveryAction).
    Probe { index: u32 },
    /// Has the worker collect this GPU's XIDs. Answered by `()`.
    Subscribe { index: u32 },
    /// Answered by a list of [`XidFacts`] when an event arrives, when `wait` ends, or when the next `Xids`
    /// request comes.
    Xids { wait: Duration },
    /// Answered by a GPU instance's [`Placement`].
    Locate { index: u32, instance_id: u32 },
}

impl Request {
    /// The GPU that the request is about.
    pub(crate) fn gpu(&self) -> Option<GpuId> {
        match self {
            Self::Start { .. } | Self::Batch(_) | Self::Xids { .. } => None,
            Self::Describe(gpu_id) => Some(gpu_id.clone()),
            Self::Fabric { index }
            | Self::MigMode { index }
            | Self::Links { index }
            | Self::AreLinked { index, .. }
            | Self::Usage { index }
            | Self::Probe { index }
            | Self::Subscribe { index }
            | Self::Locate { index, .. } => Some(GpuId::Index(*index)),
            Self::IsBusy { gpu }
            | Self::ComputeMode { gpu, .. }
            | Self::Persistence { gpu, .. }
            | Self::PowerRanges { gpu }
            | Self::ChangePower { gpu, .. }
            | Self::LimitMemory { gpu, .. }
            | Self::SetMode { gpu, .. }
            | Self::Change { gpu, .. } => Some(GpuId::Uuid(gpu.clone())),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum GpuId {
    Index(u32),
    Uuid(String),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum MigChange {
    Create {
        profile_id: u32,
        placement: Placement,
    },
    /// Without `slices`, the compute instance has the full size.
    Fill {
        profile_id: u32,
        placement: Placement,
        slices: Option<u32>,
    },
    Destroy {
        instance_id: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ModeChange {
    Made,
    /// Even Hopper and later GPUs can need a reset, for example when passed through to a virtual machine.
    NeedsReset,
    /// Another client has the GPU open.
    InUse,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SystemFacts {
    pub(crate) gpu_count: u32,
    pub(crate) driver_version: Option<String>,
    pub(crate) cuda_version: Option<u32>,
    pub(crate) failed_queries: Vec<String>,
}

/// A field is `None` if the GPU does not support its query, or if the query is in `failed_queries`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct GpuFacts {
    pub(crate) uuid: Option<String>,
    pub(crate) minor: Option<u32>,
    pub(crate) bus_id: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) brand: Option<u32>,
    pub(crate) architecture: Option<u32>,
    pub(crate) compute_capability: Option<(i32, i32)>,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) addressing_mode: Option<u32>,
    pub(crate) virtualization_mode: Option<u32>,
    pub(crate) module_id: Option<u32>,
    pub(crate) remap: Option<Remap>,
    pub(crate) mig: Mig,
    pub(crate) failed_queries: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FabricFacts {
    pub(crate) state: u8,
    pub(crate) status: u32,
    pub(crate) cluster: [u8; 16],
    pub(crate) clique: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct XidFacts {
    pub(crate) index: u32,
    pub(crate) code: u64,
    pub(crate) instance_id: Option<u32>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct LinkFacts {
    pub(crate) any_active: bool,
    pub(crate) switched: bool,
    /// The bus ID at the other end of each direct link.
    pub(crate) neighbours: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct UsageFacts {
    pub(crate) uuid: String,
    pub(crate) memory: Option<Memory>,
    pub(crate) utilization: Option<Utilization>,
    pub(crate) partitions: Vec<PartitionUsage>,
    pub(crate) processes: Option<Vec<ProcessUsage>>,
    pub(crate) can_attribute_memory: bool,
}
