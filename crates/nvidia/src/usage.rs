//! What runs on the GPUs now.

use std::path::Path;

use crate::nvml::protocol::{Request, UsageFacts};
use crate::nvml::{Access, Nvml, Session};
use crate::types::{Gpu, MAX_MINOR, Memory, NvmlError, PartitionUsage, ProcessUsage, Utilization};

/// One GPU's load. A field is `None` if NVML does not report it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuUsage {
    /// The GPU's UUID.
    pub uuid: String,
    /// The GPU's memory, including that of its MIG devices.
    pub memory: Option<Memory>,
    /// `None` in MIG mode, where NVML reports no utilization.
    pub utilization: Option<Utilization>,
    /// The GPU's MIG devices.
    pub partitions: Vec<PartitionUsage>,
    /// The processes that have a context, including MPS clients and those on MIG devices, sorted by PID.
    pub processes: Option<Vec<ProcessUsage>>,
    /// Whether the listed processes should account for the used memory. That is not so if a list is missing, or if the
    /// memory is a NUMA node, as on GH200 and GB200, where the kernel keeps pages of ended processes.
    pub can_attribute_memory: bool,
}

impl GpuUsage {
    /// Queries all GPUs concurrently in one worker. The results are in the order of NVML's indexes.
    pub fn measure(nvml: &Nvml, library: &Path) -> Result<Vec<Result<Self, NvmlError>>, NvmlError> {
        let (mut session, system) = Session::start(nvml, library, Access::Yielding)?;
        let indexes = 0..system.gpu_count.min(MAX_MINOR + 1);
        let answers = session.query_all(indexes.map(|index| Request::Usage { index }).collect());
        Ok(answers.into_iter().map(|answer| answer.map(Self::from_facts)).collect())
    }

    /// Queries one GPU, and opens no other.
    pub fn of(nvml: &Nvml, library: &Path, gpu: &Gpu) -> Result<Self, NvmlError> {
        let (mut session, index) = Session::start_on(nvml, library, gpu, Access::Yielding)?;
        session.query(Request::Usage { index }).map(Self::from_facts)
    }

    pub(crate) fn from_facts(facts: UsageFacts) -> Self {
        let UsageFacts { uuid, memory, utilization, partitions, processes, can_attribute_memory } = facts;
        Self { uuid, memory, utilization, partitions, processes, can_attribute_memory }
    }
}
