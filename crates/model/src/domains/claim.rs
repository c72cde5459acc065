//! The record that a node keeps of a claim for a domain's channel.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::record::{HeldMetadata, Pod, Record};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DomainClaim {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub boot_id: String,
    pub pods: Vec<Pod>,
    pub devices: Vec<DomainDevice>,
    /// Whether the claim was unprepared while its containers still ran.
    pub has_ended: bool,
    /// Set if the containers get device metadata files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<HeldMetadata>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DomainDevice {
    pub request: String,
    pub name: String,
    /// The domain's UID.
    pub domain: String,
    /// The domain's channel, all channels, or none on a node without a fabric.
    pub channels: Range<u32>,
}

impl DomainClaim {
    pub fn has_channels(&self) -> bool {
        self.devices.iter().any(|device| !device.channels.is_empty())
    }

    /// Whether the claim's containers get anything, and so need a CDI spec.
    pub fn has_edits(&self) -> bool {
        self.has_channels() || self.metadata.is_some()
    }

    /// Each domain with its own channel. A claim for all channels has none.
    pub fn own_channels(&self) -> impl Iterator<Item = (&str, u32)> {
        let single = self.devices.iter().filter(|device| device.channels.len() == 1);
        single.map(|device| (device.domain.as_str(), device.channels.start))
    }

    /// The claim without its devices, in the form that finds its containers.
    pub fn identity(&self) -> Record {
        let mut record = Record::new(&self.uid, &self.boot_id, Vec::new());
        (record.namespace, record.name, record.pods) =
            (self.namespace.clone(), self.name.clone(), self.pods.clone());
        record
    }
}
