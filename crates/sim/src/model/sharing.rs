//! How GPUs are wired, set up and loaded.

use std::fmt;
use std::str::FromStr;

/// The names of the compute modes, by NVML's numbers.
pub const COMPUTE_MODES: [&str; 4] = ["Default", "Exclusive_Thread", "Prohibited", "Exclusive_Process"];
/// The names of the time slices, by `nvidia-smi`'s numbers.
pub const TIME_SLICES: [&str; 4] = ["Default", "Short", "Medium", "Long"];

/// Which GPUs NVLink joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nvlink {
    /// None.
    None,
    /// A bridge joins 0 with 1, 2 with 3, and so on.
    Pairs,
    /// Switches join all.
    All,
}

impl Nvlink {
    /// As cards of this profile are sold.
    pub fn usual_for(profile: &str) -> Self {
        match profile {
            "l4" => Self::None,
            "a30" | "v100" => Self::Pairs,
            _ => Self::All,
        }
    }

    /// What `--nvlink` calls it.
    pub fn name(self) -> &'static str {
        ["none", "pairs", "all"][self as usize]
    }
}

impl FromStr for Nvlink {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let all = [Self::None, Self::Pairs, Self::All];
        all.into_iter().find(|wiring| wiring.name() == text).ok_or("expected none, pairs or all")
    }
}

/// What a GPU forgets with its driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// An index into [`COMPUTE_MODES`].
    pub compute_mode: u32,
    /// An index into [`TIME_SLICES`].
    pub time_slice: u32,
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name =
            |names: [&'static str; 4], number| names.get(number as usize).copied().unwrap_or("Undefined");
        write!(
            f,
            "compute mode {}, time slice {}",
            name(COMPUTE_MODES, self.compute_mode),
            name(TIME_SLICES, self.time_slice)
        )
    }
}

/// A process, as NVML's usage queries show it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    /// Its ID.
    pub pid: u32,
    /// The device memory that it holds.
    pub memory_mib: u32,
    /// The percentage of the time in which its kernels run.
    pub utilization: u32,
    /// The GPU instance that it runs on.
    pub instance: Option<u32>,
}

/// What is wrong with the MPS programs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MpsFaults {
    /// The message with which a control daemon fails to start.
    pub refusal: Option<String>,
    /// A control daemon dies when this changes.
    pub crashes: u32,
}
