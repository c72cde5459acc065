//! What runs on the GPUs now, for metrics.

use std::path::Path;

use crate::nvml::protocol::{Request, UsageFacts};
use crate::nvml::{Access, Nvml, Session};
use crate::types::{MAX_MINOR, Memory, NvmlError, PartitionUsage, ProcessUsage, Utilization};

/// One GPU's load. A field is `None` where NVML does not tell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuUsage {
    /// The GPU.
    pub uuid: String,
    /// With that of its partitions.
    pub memory: Option<Memory>,
    /// NVML has none in MIG mode.
    pub utilization: Option<Utilization>,
    /// Its MIG devices.
    pub partitions: Vec<PartitionUsage>,
    /// Its compute processes and MPS clients, with those on its partitions, by PID.
    pub processes: Option<Vec<ProcessUsage>>,
}

impl GpuUsage {
    /// Asks every GPU, side by side in one worker. The answers are by NVML's index.
    pub fn measure(nvml: &Nvml, library: &Path) -> Result<Vec<Result<Self, NvmlError>>, NvmlError> {
        let (mut session, system) = Session::start(nvml, library, Access::Yielding)?;
        let indexes = 0..system.gpu_count.min(MAX_MINOR + 1);
        let answers = session.query_all(indexes.map(|index| Request::Usage { index }).collect());
        Ok(answers.into_iter().map(|answer| answer.map(Self::from_facts)).collect())
    }

    fn from_facts(UsageFacts { uuid, memory, utilization, partitions, processes }: UsageFacts) -> Self {
        Self { uuid, memory, utilization, partitions, processes }
    }
}
