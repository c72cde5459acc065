//! Reads and changes a GPU's settings. A reboot restores all of their defaults.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::nvml::protocol::Request;
use crate::nvml::smi::{self, Outcome, one_line};
use crate::nvml::{Access, Nvml, Session};
use crate::types::{ComputeMode, NvmlError, PowerChange, PowerRanges, TimeSlice};

/// Why a setting was not read or changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    /// The GPU does not support the setting. Nothing has changed, and a retry won't help.
    #[error("this GPU does not support the setting: {0}")]
    NotSupported(String),
    /// NVML or `nvidia-smi` failed or timed out. The change may still have been made.
    #[error(transparent)]
    Nvml(#[from] NvmlError),
}

/// One GPU's settings. Each call takes the GPU's lock, so first drop any [`MigEditor`](crate::MigEditor) for
/// the GPU.
pub struct Settings<'a> {
    nvml: &'a Nvml,
    volume: &'a Path,
    gpu: &'a str,
}

impl<'a> Settings<'a> {
    /// For the GPU with this UUID, through the NVML and the `nvidia-smi` of a library volume.
    pub fn new(nvml: &'a Nvml, volume: &'a Path, gpu: &'a str) -> Self {
        Self { nvml, volume, gpu }
    }

    /// The current compute mode.
    pub fn compute_mode(&self) -> Result<ComputeMode, SettingError> {
        self.ask(Request::ComputeMode { gpu: self.gpu.into(), set: None }, "compute mode")
    }

    /// Changes the compute mode. Existing contexts keep running.
    pub fn set_compute_mode(&self, mode: ComputeMode) -> Result<(), SettingError> {
        self.ask::<ComputeMode>(
            Request::ComputeMode { gpu: self.gpu.into(), set: Some(mode) },
            "compute mode",
        )
        .map(drop)
    }

    /// The current time slice.
    pub fn time_slice(&self) -> Result<TimeSlice, SettingError> {
        let table = self.compute_policy("--list")?;
        let unknown = || format!("nvidia-smi compute-policy lists no known time slice: {}", one_line(&table));
        time_slice_in(&table).ok_or_else(|| NvmlError::Refused(unknown()).into())
    }

    /// Changes the time slice. This runs `nvidia-smi`, because NVML has no public call for it.
    pub fn set_time_slice(&self, slice: TimeSlice) -> Result<(), SettingError> {
        self.compute_policy(&format!("--set-timeslice={}", slice as u8)).map(drop)
    }

    /// Whether persistence mode is on.
    pub fn persistence(&self) -> Result<bool, SettingError> {
        self.ask(Request::Persistence { gpu: self.gpu.into(), set: None }, "persistence mode")
    }

    /// Turns persistence mode on or off. `nvidia-persistenced` opens or closes the GPU accordingly.
    pub fn set_persistence(&self, is_on: bool) -> Result<(), SettingError> {
        self.ask::<bool>(Request::Persistence { gpu: self.gpu.into(), set: Some(is_on) }, "persistence mode")
            .map(drop)
    }

    /// The current power limit, and the limits and clocks that the card allows.
    pub fn power_ranges(&self) -> Result<PowerRanges, SettingError> {
        self.ask(Request::PowerRanges { gpu: self.gpu.into() }, "power management")
    }

    /// Changes the power limit, or locks or unlocks a clock.
    pub fn change_power(&self, change: PowerChange) -> Result<(), SettingError> {
        let feature = match change {
            PowerChange::Limit(_) => "adjustable power limit",
            PowerChange::GraphicsClock(_) => "lock for its graphics clock",
            PowerChange::MemoryClock(_) => "lock for its memory clock",
        };
        self.ask::<bool>(Request::ChangePower { gpu: self.gpu.into(), change }, feature).map(drop)
    }

    /// Limits the GPU memory that the processes of a cgroup v2 directory can allocate, and verifies the limit.
    pub fn limit_memory(&self, cgroup: &Path, bytes: u64) -> Result<(), SettingError> {
        let request = Request::LimitMemory { gpu: self.gpu.into(), cgroup: cgroup.into(), bytes };
        match self.ask::<u64>(request, "memory limit for cgroups, which needs driver 615")? {
            shown if shown == bytes => Ok(()),
            shown => Err(NvmlError::Refused(format!(
                "the driver shows a limit of {shown} bytes instead of {bytes}"
            ))
            .into()),
        }
    }

    fn ask<T: DeserializeOwned>(&self, request: Request, feature: &str) -> Result<T, SettingError> {
        let library = self.volume.join("lib64/libnvidia-ml.so.1");
        let (mut session, _) = Session::start(self.nvml, &library, Access::Changing(self.gpu))?;
        session
            .ask::<Option<T>>(request)?
            .ok_or_else(|| SettingError::NotSupported(format!("it has no {feature}")))
    }

    fn compute_policy(&self, action: &str) -> Result<String, SettingError> {
        let arguments = ["compute-policy", "-i", self.gpu, action];
        match smi::run(self.nvml, self.volume, self.gpu, &arguments)? {
            Outcome::Done(text) => Ok(text),
            Outcome::NotSupported(complaint) => Err(SettingError::NotSupported(complaint)),
            Outcome::Failed(complaint) => Err(NvmlError::Refused(complaint).into()),
        }
    }
}

/// Parses a row such as `|   0   Timeslice       Default       |`.
fn time_slice_in(table: &str) -> Option<TimeSlice> {
    match table.split_whitespace().skip_while(|word| *word != "Timeslice").nth(1)? {
        "Default" => Some(TimeSlice::Default),
        "Short" => Some(TimeSlice::Short),
        "Medium" => Some(TimeSlice::Medium),
        "Long" => Some(TimeSlice::Long),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_a_known_value_in_the_row_is_a_time_slice(
            noise in "[^T]{0,40}",
            value in "Default|Short|Medium|Long|Undefined|[a-z]{0,6}",
        ) {
            let found = time_slice_in(&format!("{noise}\n|   0   Timeslice       {value:14}|\n{noise}"));
            let is_known = ["Default", "Short", "Medium", "Long"].contains(&value.as_str());
            prop_assert_eq!(found.map(|slice| format!("{slice:?}")), is_known.then_some(value));
        }
    }
}
