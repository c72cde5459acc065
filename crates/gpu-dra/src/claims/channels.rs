//! Whether this node can give a claim its IMEX channel.

use std::sync::Arc;
use std::time::Duration;

use nvidia::Fabric;

use super::record::HeldChannel;
use super::{Error, Preparer, Record};
use crate::node::{DeviceNode, NodeSnapshot};
use crate::{imex, specs};

const LABELS_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ChannelError {
    #[error("no IMEX channel can be used now: {0}")]
    NotReady(Fabric),
    #[error(
        "the IMEX channel is of clique {pool}, but this node is now in {now}; recreate the claim and its pods"
    )]
    OtherClique { pool: String, now: String },
    #[error(
        "this node's driver has no IMEX channels; it needs version 550 or later, and NVreg_ImexChannelCount above 1"
    )]
    NoChannels,
    #[error("the plugin has not yet read its Node, whose labels may name the clique; the kubelet will retry")]
    LabelsUnknown,
    #[error(
        "IMEX channel {channel} is not among the 1 to {last} that this node hands out; see NVreg_ImexChannelCount"
    )]
    OutOfRange { channel: u32, last: u32 },
}

impl Preparer {
    /// Checks the record's channels against the fabric as it is now, and fills in their nodes.
    pub(super) async fn resolve_channels(
        &self,
        record: &mut Record,
        node: &Arc<NodeSnapshot>,
    ) -> Result<(), Error> {
        let mut metadata = self.own_node.metadata.clone();
        let _ = tokio::time::timeout(LABELS_LIMIT, metadata.wait_for(Option::is_some)).await;
        let labels = metadata.borrow().as_ref().map(|node| node.labels.clone());
        let labels = labels.ok_or(ChannelError::LabelsUnknown)?;
        let asked = node.clone();
        let fabric = tokio::task::spawn_blocking(move || fabric_now(&asked)).await.map_err(|_| Error::Bug)?;
        for channel in record.devices.iter_mut().filter_map(|device| device.channel.as_mut()) {
            check_clique(&channel.pool, &fabric, imex::declared_pool(&labels))?;
            channel.locate(major_of(channel.number, node.inventory.channels)?, node);
        }
        Ok(())
    }
}

impl HeldChannel {
    /// The major is the kernel's choice, anew with each load of the driver.
    pub(super) fn locate(&mut self, major: u32, node: &NodeSnapshot) {
        self.nodes = specs::edits::only_nodes(node, &[DeviceNode::channel(major, self.number)]).device_nodes;
    }
}

/// Asks the GPUs now. A job that starts on a fabric that has just failed would hang, not fail.
fn fabric_now(node: &NodeSnapshot) -> Fabric {
    let gpus: Vec<_> = node.inventory.gpus.iter().map(|gpu| gpu.index).collect();
    Fabric::discover(&node.nvml, &node.library(), &gpus)
}

/// `declared` is the node's `imex-domain` label, which stands in for the clique, also where NVML shows none.
fn check_clique(pool: &str, fabric: &Fabric, declared: Option<&str>) -> Result<(), ChannelError> {
    let now = match (fabric, declared) {
        (Fabric::Ready(_) | Fabric::Absent, Some(declared)) => declared,
        (Fabric::Ready(clique), None) => clique,
        _ => return Err(ChannelError::NotReady(fabric.clone())),
    };
    if now == pool { Ok(()) } else { Err(ChannelError::OtherClique { pool: pool.into(), now: now.into() }) }
}

/// The channel's major. Channel 0 is what programs get that have no claim, so it separates nobody.
fn major_of(channel: u32, channels: Option<nvidia::Channels>) -> Result<u32, ChannelError> {
    let channels = channels.filter(|channels| channels.count > 1).ok_or(ChannelError::NoChannels)?;
    let last = channels.count - 1;
    if (1..=last).contains(&channel) {
        Ok(channels.major)
    } else {
        Err(ChannelError::OutOfRange { channel, last })
    }
}
