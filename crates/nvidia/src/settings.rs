//! Reads and changes a GPU's compute mode and time slice. A reboot resets both.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::nvml::protocol::Request;
use crate::nvml::smi::{self, Output};
use crate::nvml::{Access, Nvml, Session};
use crate::types::{ComputeMode, NvmlError, TimeSlice};

/// `nvidia-smi`'s exit code for an operation that the GPU does not support.
const NOT_AVAILABLE: i32 = 3;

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
        self.ask(Request::ComputeMode { gpu: self.gpu.into(), set: None })
    }

    /// Changes the compute mode. Existing contexts keep running.
    pub fn set_compute_mode(&self, mode: ComputeMode) -> Result<(), SettingError> {
        self.ask::<ComputeMode>(Request::ComputeMode { gpu: self.gpu.into(), set: Some(mode) }).map(drop)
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

    fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, SettingError> {
        let library = self.volume.join("lib64/libnvidia-ml.so.1");
        let (mut session, _) = Session::start(self.nvml, &library, Access::Changing(self.gpu))?;
        session.ask::<Option<T>>(request)?.ok_or(SettingError::NotSupported("it has no compute mode".into()))
    }

    fn compute_policy(&self, action: &str) -> Result<String, SettingError> {
        let arguments = ["compute-policy", "-i", self.gpu, action];
        let Output { status, text } = smi::run(self.nvml, self.volume, self.gpu, &arguments)?;
        let complaint = format!("nvidia-smi {} ({status}): {}", arguments.join(" "), one_line(&text));
        if status.code() == Some(NOT_AVAILABLE) || text.contains("Not Supported") {
            Err(SettingError::NotSupported(complaint))
        } else if !status.success() || text.contains("Failed to") {
            Err(NvmlError::Refused(complaint).into())
        } else {
            Ok(text)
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

fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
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
