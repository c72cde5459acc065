//! Identifies a GPU, or a range of its MIG slices, independently of device names.

use nvidia::Placement;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceLocation {
    /// The GPU's UUID.
    pub gpu: String,
    /// `None` means the whole GPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,
}

impl DeviceLocation {
    /// How messages name it, given its GPU's name.
    pub fn title(&self, gpu: &str) -> String {
        self.placement.map_or(gpu.into(), |at| format!("the partition at slice {} of {gpu}", at.start))
    }

    pub fn whole(gpu: &str) -> Self {
        Self { gpu: gpu.into(), placement: None }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.gpu == other.gpu && self.placement.zip(other.placement).is_none_or(|(a, b)| a.overlaps(b))
    }
}
