//! A claim's IMEX channels: checks that this node can provide them, and creates their device nodes.

use std::time::Duration;

use cdi::ContainerEdits;
use model::imex;
use model::record::{DeviceKind, HeldDevice, Record};
use node::specs::edits;
use node::{DeviceNode, NodeSnapshot};
use nvidia::Fabric;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::effect::{Effect, Readiness};
use crate::context::Context;
use crate::error::{Error, Unusable};

const LABELS_LIMIT: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum ChannelError {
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

pub struct Imex;

impl Effect for Imex {
    fn needs_check(&self, record: &Record) -> bool {
        record.channels().next().is_some()
    }

    fn check(&self, context: &Context, record: &Record, node: &NodeSnapshot) -> Result<(), Error> {
        check_daemon(context, Some(node), !context.store.claims.has(&record.uid))?;
        // The check starts NVML, so a prepare that waits for a held channel must not repeat it.
        drop(context.store.claims.lock_if_free(record)?);
        check_channels(context, record, node).map_err(|cause| Error::Refused(cause.into()))
    }

    fn admit(&self, _: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        locate_channels(record, node);
        Ok(())
    }

    fn apply(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        for channel in locate_channels(record, node) {
            node.make_in_dev_root(&channel, &context.kernel).inspect(|failure| tracing::warn!("{failure}"));
        }
        Ok(())
    }

    /// Checks the daemon again. Now that the record exists, the daemon is not stopped for a change.
    fn readiness(&self, context: &Context, record: &Record) -> Result<Readiness, Error> {
        let check = |_| check_daemon(context, context.states.borrow().ready(), false).err();
        let problem = record.channels().next().and_then(check);
        Ok(problem.map_or(Readiness::Ready, Readiness::Starting))
    }

    fn cdi_edits(&self, device: &HeldDevice, edits: &mut ContainerEdits) {
        edits
            .device_nodes
            .extend(device.kind.channel().into_iter().flat_map(|channel| channel.nodes.clone()));
    }
}

/// Checks `nvidia-imex`, if gpu-dra runs it.
fn check_daemon(context: &Context, node: Option<&NodeSnapshot>, is_new: bool) -> Result<(), Error> {
    let Some(daemon) = &context.imex_daemon else { return Ok(()) };
    let problem = match node.map(NodeSnapshot::fabric) {
        Some(Fabric::Absent) => None,
        Some(Fabric::Ready(clique)) => {
            // A daemon that is waiting for the node's jobs to end must get no new ones.
            let report = daemon.node_report.read()?.filter(|_| is_new);
            report.and_then(|report| report.problem).or(daemon.require_ready(&clique).err())
        }
        Some(unusable) => Some(unusable.to_string()),
        None => Some("the NVIDIA driver can't be used".into()),
    };
    problem.map_or(Ok(()), |problem| Err(Unusable::NotNow("the IMEX channel".into(), problem).into()))
}

/// Checks the record's channels against the fabric as it is now.
fn check_channels(context: &Context, record: &Record, node: &NodeSnapshot) -> Result<(), ChannelError> {
    let mut metadata = context.own_node.metadata.clone();
    let _ = Handle::current()
        .block_on(async { timeout(LABELS_LIMIT, metadata.wait_for(Option::is_some)).await.is_ok() });
    let labels =
        metadata.borrow().as_ref().map(|node| node.labels.clone()).ok_or(ChannelError::LabelsUnknown)?;
    let fabric = node.fabric_now();
    record.channels().try_for_each(|channel| {
        check_clique(&channel.pool, &fabric, imex::declared_pool(&labels))?;
        check_number(channel.number, node.inventory.channels)
    })
}

/// Stores each channel's device node in the record, and returns the nodes. The major number can change with each load
/// of the driver.
fn locate_channels(record: &mut Record, node: &NodeSnapshot) -> Vec<DeviceNode> {
    let locate = |device: &mut HeldDevice| {
        let DeviceKind::ImexChannel(channel) = &mut device.kind else { return None };
        let located = DeviceNode::channel(node.inventory.channels?.major, channel.number);
        channel.nodes = edits::only_nodes(node, std::slice::from_ref(&located)).device_nodes;
        Some(located)
    };
    record.devices.iter_mut().filter_map(locate).collect()
}

/// Checks that the node is in the channel's clique. `declared` is the node's `imex-domain` label, which overrides the
/// clique, even if NVML reports none.
fn check_clique(pool: &str, fabric: &Fabric, declared: Option<&str>) -> Result<(), ChannelError> {
    let now = match (fabric, declared) {
        (Fabric::Ready(_) | Fabric::Absent, Some(declared)) => declared,
        (Fabric::Ready(clique), None) => clique,
        _ => return Err(ChannelError::NotReady(fabric.clone())),
    };
    if now == pool { Ok(()) } else { Err(ChannelError::OtherClique { pool: pool.into(), now: now.into() }) }
}

/// Checks that the channel is in range. Channel 0 isolates nothing, because programs without a claim get it.
fn check_number(channel: u32, channels: Option<nvidia::Channels>) -> Result<(), ChannelError> {
    let channels = channels.filter(|channels| channels.count > 1).ok_or(ChannelError::NoChannels)?;
    let last = channels.count - 1;
    if (1..=last).contains(&channel) { Ok(()) } else { Err(ChannelError::OutOfRange { channel, last }) }
}
