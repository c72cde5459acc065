//! The Node annotation in which a plugin lists its GPUs that can't be allocated. ResourceSlices have no place for those.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A JSON list of [`WithheldGpu`]. A node whose GPUs are all in service has no such annotation.
pub const ANNOTATION: &str = "gpu.nvidia.com/withheld";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WithheldGpu {
    /// The PCI address, if NVML has never told the GPU's minor.
    pub name: String,
    pub pci_address: Option<String>,
    pub uuid: Option<String>,
    pub product: Option<String>,
    pub state: Withheld,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Withheld {
    Unhealthy,
    Excluded,
    Maintenance,
    #[serde(other)]
    Unavailable,
}

pub fn read(annotations: &BTreeMap<String, String>) -> serde_json::Result<Vec<WithheldGpu>> {
    annotations.get(ANNOTATION).map_or(Ok(Vec::new()), |text| serde_json::from_str(text))
}
