//! A GPU's time slice and compute mode follow what its holders ask for.
//!
//! What a setting was before is in `settings/<GPU UUID>.json`, and synced, before it is changed. It is the
//! GPU's and not a claim's, since the last of several claims restores what the first one found.

use std::fs;
use std::path::PathBuf;

use nvidia::{ComputeMode, SettingError, Settings, TimeSlice};
use serde::{Deserialize, Serialize};

use crate::claims::ledger::{at, list, remove, replace};
use crate::claims::{Ledger, StateError};
use crate::node::NodeSnapshot;

/// `None` is a setting that is left alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GpuSettings {
    pub time_slice: Option<TimeSlice>,
    pub compute_mode: Option<ComputeMode>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Earlier {
    /// Another load of the driver starts with its own settings.
    driver_load: String,
    #[serde(flatten)]
    settings: GpuSettings,
}

impl Ledger {
    /// Gives a GPU what its holders want, and takes back what none wants any more. The caller holds its lock.
    pub(in crate::claims) fn settle(&self, gpu: &str, node: &NodeSnapshot) -> Result<(), StateError> {
        let mut holders = self.records_on(gpu)?;
        holders.retain(|record| !self.is_ended(&record.uid));
        // What these have asked for is not known.
        let may_restore = !holders.iter().any(|record| record.salvaged || record.is_adopted());
        let devices = holders.iter().flat_map(|record| record.owned()).filter(|device| device.uuid == gpu);
        let time_slice = devices.clone().find_map(|device| device.time_slice);
        // So that a program which misses the daemon fails, and does not run without limits.
        let is_exclusive = devices.clone().any(|device| device.mps.is_some() && device.partition.is_none());

        let card = Settings::new(&node.nvml, node.volume.path(), gpu);
        let tuner = Tuner { ledger: self, gpu, driver_load: &node.driver_load, may_restore };
        let slice = tuner.follow(
            time_slice,
            |s| &mut s.time_slice,
            || card.time_slice(),
            |to| card.set_time_slice(to),
        );
        let mode = is_exclusive.then_some(ComputeMode::ExclusiveProcess);
        let mode = tuner.follow(
            mode,
            |s| &mut s.compute_mode,
            || card.compute_mode(),
            |to| card.set_compute_mode(to),
        );
        match slice {
            // An older card has only that one.
            Err(StateError::Setting(_, SettingError::NotSupported(_)))
                if time_slice == Some(TimeSlice::Default) =>
            {
                mode
            }
            _ => slice.and(mode),
        }
    }

    /// What has to be restored on a GPU. If that is unreadable, the driver's defaults are the best guess.
    pub fn earlier_settings(&self, gpu: &str, driver_load: impl FnOnce() -> String) -> GpuSettings {
        match fs::read(self.settings_path(gpu))
            .and_then(|bytes| Ok(serde_json::from_slice::<Earlier>(&bytes)?))
        {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => GpuSettings::default(),
            Ok(earlier) if earlier.driver_load == driver_load() => earlier.settings,
            Ok(_) => GpuSettings::default(),
            Err(_) => {
                GpuSettings { time_slice: Some(TimeSlice::Default), compute_mode: Some(ComputeMode::Default) }
            }
        }
    }

    pub fn note_earlier_settings(
        &self,
        gpu: &str,
        driver_load: &str,
        settings: GpuSettings,
    ) -> Result<(), StateError> {
        let path = self.settings_path(gpu);
        if settings == GpuSettings::default() {
            return remove(&path);
        }
        let write = || {
            replace(&path, &serde_json::to_vec(&Earlier { driver_load: driver_load.into(), settings })?, true)
        };
        write().map_err(at(&path))
    }

    /// Settles the GPUs that have something to restore, and forgets what an earlier driver left. It takes their locks.
    pub(in crate::claims) fn settle_all(&self, node: &NodeSnapshot) -> Result<(), StateError> {
        let files = list(&self.directory.join("settings"))?;
        let settle = |gpu: &str| {
            let _lock = self.lock_gpu(gpu)?;
            if self.earlier_settings(gpu, || node.driver_load.clone()) == GpuSettings::default() {
                return remove(&self.settings_path(gpu));
            }
            // While a claim has it, that claim's own calls see to it.
            let is_idle = node.inventory.gpu(gpu).is_some() && self.holders(gpu)?.is_empty();
            if is_idle { self.settle(gpu, node) } else { Ok(()) }
        };
        files.iter().filter_map(|name| name.strip_suffix(".json")).map(settle).fold(Ok(()), Result::and)
    }

    fn settings_path(&self, gpu: &str) -> PathBuf {
        self.directory.join(format!("settings/{gpu}.json"))
    }
}

struct Tuner<'a> {
    ledger: &'a Ledger,
    gpu: &'a str,
    driver_load: &'a str,
    may_restore: bool,
}

impl Tuner<'_> {
    /// One setting. It is asked for only if it is wanted, and set only if it differs or was changed.
    fn follow<T: Copy + PartialEq>(
        &self,
        wanted: Option<T>,
        field: fn(&mut GpuSettings) -> &mut Option<T>,
        read: impl Fn() -> Result<T, SettingError>,
        set: impl Fn(T) -> Result<(), SettingError>,
    ) -> Result<(), StateError> {
        let failed = |cause| StateError::Setting(self.gpu.into(), cause);
        let mut earlier = self.ledger.earlier_settings(self.gpu, || self.driver_load.into());
        let Some(wanted) = wanted else {
            let Some(original) = field(&mut earlier).take().filter(|_| self.may_restore) else {
                return Ok(());
            };
            match set(original) {
                Ok(()) | Err(SettingError::NotSupported(_)) => {}
                // A card that refuses this has probably refused the change too.
                Err(_) if read().is_ok_and(|now| now == original) => {}
                Err(cause) => return Err(failed(cause)),
            }
            return self.ledger.note_earlier_settings(self.gpu, self.driver_load, earlier);
        };
        let now = read().map_err(failed)?;
        if now == wanted {
            return Ok(());
        }
        field(&mut earlier).get_or_insert(now);
        self.ledger.note_earlier_settings(self.gpu, self.driver_load, earlier)?;
        set(wanted).map_err(failed)
    }
}
