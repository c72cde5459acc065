//! The CDI specs of claims for ComputeDomains: this driver's, and those that the Go driver has left.
//!
//! Both use the same CDI IDs, because the kubelet keeps a claim's first IDs even across a reboot. The file names differ,
//! so a claim is the Go driver's for as long as it has a file with the Go driver's name.

use std::io::{self, ErrorKind};

use cdi::{Device, FileError, Spec, SpecDir};
use model::DriverName;
use model::domains::{DomainClaim, DomainDevice};

use super::{edits, grants, names};
use crate::device_metadata::ClaimMetadata;
use crate::device_nodes::DeviceNode;
use crate::snapshot::NodeSnapshot;

const DRIVER: DriverName = DriverName::COMPUTE_DOMAIN;
/// The Go driver's device for its own daemon pods.
const GO_DAEMON: &str = "daemon-0";

pub fn file(uid: &str) -> String {
    cdi::transient_name(&format!("k8s.{DRIVER}/channel"), uid)
}

pub fn id(uid: &str, device: &str) -> String {
    cdi::qualified_name(&names::claim_kind(DRIVER), &names::in_claim_spec(uid, device))
}

/// `None` if the claim's containers get nothing, or the NVIDIA driver has lost its channels.
pub fn spec(claim: &DomainClaim, metadata: Option<&ClaimMetadata<'_>>, node: &NodeSnapshot) -> Option<Spec> {
    let device = |device: &DomainDevice| {
        let channel = |number| Some(DeviceNode::channel(node.inventory.channels?.major, number));
        let nodes: Vec<_> = device.channels.clone().map(channel).collect::<Option<_>>()?;
        let mut edits = edits::only_nodes(node, &nodes);
        edits.mounts.extend(metadata.map(|files| files.mount(&device.request)));
        Some(Device::new(names::in_claim_spec(&claim.uid, &device.name), edits))
    };
    let devices = claim.devices.iter().map(device).collect::<Option<_>>().filter(|_| claim.has_edits())?;
    Some(Spec::new(names::claim_kind(DRIVER), Default::default(), devices))
}

/// The claims that the Go driver has prepared.
pub struct GoClaims<'a>(pub &'a SpecDir);

impl GoClaims<'_> {
    pub fn uids(&self) -> io::Result<Vec<String>> {
        let prefix = names::claim_file(DRIVER, "");
        let directory = self.0.path(&prefix).map_err(io::Error::other)?.with_file_name("");
        let entries = match std::fs::read_dir(directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            other => other?.collect::<io::Result<Vec<_>>>()?,
        };
        let uid = |entry: &std::fs::DirEntry| {
            Some(entry.file_name().to_str()?.strip_prefix(&prefix)?.strip_suffix(".yaml")?.to_owned())
        };
        Ok(entries.iter().filter_map(uid).collect())
    }

    /// Whether the claim is that of one of the Go driver's daemon pods.
    pub fn is_daemon(&self, uid: &str) -> bool {
        self.read(uid).is_some_and(|spec| spec.devices.iter().any(|device| device.name.ends_with(GO_DAEMON)))
    }

    pub fn ids(uid: &str, device: &str) -> Vec<String> {
        let management = (device == GO_DAEMON).then(|| cdi::qualified_name(&names::base_kind(DRIVER), "all"));
        management.into_iter().chain([id(uid, device)]).collect()
    }

    pub fn device_numbers(&self, uid: &str) -> Vec<device_cgroup::Device> {
        let devices = self.read(uid).map(|spec| spec.devices).unwrap_or_default();
        devices.iter().flat_map(|device| grants::numbers(&device.container_edits)).collect()
    }

    pub fn remove(&self, uid: &str) -> Result<(), FileError> {
        self.0.remove(&names::claim_file(DRIVER, uid))
    }

    pub fn remove_base_spec(&self) -> Result<(), FileError> {
        self.0.remove(&names::base_file(DRIVER))
    }

    fn read(&self, uid: &str) -> Option<Spec> {
        self.0.read(&names::claim_file(DRIVER, uid)).ok().flatten()
    }
}
