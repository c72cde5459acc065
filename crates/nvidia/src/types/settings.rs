//! The values of the settings that control how processes share a GPU.

use serde::{Deserialize, Serialize};

/// How many processes may have a context on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ComputeMode {
    /// Any number of processes.
    Default,
    /// No process.
    Prohibited,
    /// One process, such as an MPS server.
    ExclusiveProcess,
}

/// How long a context runs before the GPU switches to the next. The numbers are `nvidia-smi`'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimeSlice {
    /// The driver's choice.
    Default = 0,
    /// Favours latency.
    Short = 1,
    /// Between `Short` and `Long`.
    Medium = 2,
    /// Favours throughput.
    Long = 3,
}
