//! The values of the settings that control how processes share a GPU.

use serde::{Deserialize, Serialize};

/// How many processes may have a context on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ComputeMode {
    /// Any number.
    Default,
    /// None.
    Prohibited,
    /// One, such as an MPS server.
    ExclusiveProcess,
}

/// How long a context runs before the next has its turn. The numbers are `nvidia-smi`'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimeSlice {
    /// The driver's choice.
    Default = 0,
    /// For latency.
    Short = 1,
    /// In between.
    Medium = 2,
    /// For throughput.
    Long = 3,
}
