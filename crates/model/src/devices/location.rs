//! A piece of hardware, whatever it is called.

use nvidia::Placement;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceLocation {
    /// Its GPU's UUID.
    pub gpu: String,
    /// `None` is all of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Placement>,
}

impl DeviceLocation {
    pub fn whole(gpu: &str) -> Self {
        Self { gpu: gpu.into(), placement: None }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.gpu == other.gpu && self.placement.zip(other.placement).is_none_or(|(a, b)| a.overlaps(b))
    }
}
