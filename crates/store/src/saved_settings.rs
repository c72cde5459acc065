//! `settings/<GPU UUID>.json` stores a GPU's original settings, from before a claim changed them.
//!
//! There is one file per GPU, not per claim, because the last of several claims restores what the first one found.

use std::path::PathBuf;

use nvidia::{ComputeMode, TimeSlice};
use serde::{Deserialize, Serialize};

use crate::envelope::StoredFile;
use crate::error::Error;
use crate::files::list_stems;

/// The settings to restore on a GPU. `None` means that a setting was not changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuSettings {
    pub time_slice: Option<TimeSlice>,
    pub compute_mode: Option<ComputeMode>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Saved {
    /// The load of the kernel module that the saved values apply to. A reload resets the settings.
    driver_load: String,
    time_slice: Option<TimeSlice>,
    compute_mode: Option<ComputeMode>,
}

#[derive(Clone)]
pub struct SavedSettings {
    pub(crate) directory: PathBuf,
}

impl SavedSettings {
    /// The settings to restore on a GPU. If its file is unreadable, the NVIDIA driver's defaults are the best guess.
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

    /// Saves the settings to restore on a GPU, or removes the GPU's file if there are none.
    pub fn set(&self, gpu: &str, driver_load: &str, settings: GpuSettings) -> Result<(), Error> {
        if settings == GpuSettings::default() {
            return self.file(gpu).remove();
        }
        let GpuSettings { time_slice, compute_mode } = settings;
        self.file(gpu).write(&Saved { driver_load: driver_load.into(), time_slice, compute_mode })
    }

    /// The UUIDs of the GPUs that have a file.
    pub fn gpus(&self) -> Result<Vec<String>, Error> {
        list_stems(&self.directory)
    }

    fn file(&self, gpu: &str) -> StoredFile<Saved> {
        StoredFile::new(self.directory.join(format!("{gpu}.json")), true)
    }
}
