//! `settings/<GPU UUID>.json` has what a GPU's settings were before a claim changed them.
//!
//! The file is the GPU's and not a claim's, since the last of several claims restores what the first one found.

use std::path::PathBuf;

use nvidia::{ComputeMode, TimeSlice};
use serde::{Deserialize, Serialize};

use crate::envelope::StoredFile;
use crate::error::Error;
use crate::files::list;

/// `None` is a setting that is left alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuSettings {
    pub time_slice: Option<TimeSlice>,
    pub compute_mode: Option<ComputeMode>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Saved {
    /// Another load of the driver starts with its own settings.
    driver_load: String,
    time_slice: Option<TimeSlice>,
    compute_mode: Option<ComputeMode>,
}

#[derive(Clone)]
pub struct SavedSettings {
    pub(crate) directory: PathBuf,
}

impl SavedSettings {
    /// What has to be restored on a GPU. If its file is unreadable, the driver's defaults are the best guess.
    pub fn get(&self, gpu: &str, present_load: impl FnOnce() -> String) -> GpuSettings {
        match self.file(gpu).read() {
            Ok(Some(Saved { driver_load, time_slice, compute_mode })) if driver_load == present_load() => {
                GpuSettings { time_slice, compute_mode }
            }
            Ok(_) => GpuSettings::default(),
            Err(_) => {
                GpuSettings { time_slice: Some(TimeSlice::Default), compute_mode: Some(ComputeMode::Default) }
            }
        }
    }

    /// With nothing to restore, it removes the GPU's file.
    pub fn set(&self, gpu: &str, driver_load: &str, settings: GpuSettings) -> Result<(), Error> {
        if settings == GpuSettings::default() {
            return self.file(gpu).remove();
        }
        let GpuSettings { time_slice, compute_mode } = settings;
        self.file(gpu).write(&Saved { driver_load: driver_load.into(), time_slice, compute_mode })
    }

    /// The UUIDs of the GPUs that have a file.
    pub fn gpus(&self) -> Result<Vec<String>, Error> {
        Ok(list(&self.directory)?
            .iter()
            .filter_map(|name| name.strip_suffix(".json"))
            .map(String::from)
            .collect())
    }

    fn file(&self, gpu: &str) -> StoredFile<Saved> {
        StoredFile::new(self.directory.join(format!("{gpu}.json")), true)
    }
}
