//! The trait that each operation on an idle GPU implements.

use std::time::Duration;

use kubelet_plugin::{Events, NodeMetadata};
use node::NodeSnapshot;
use nvidia::Gpu;
use process::Fatal;
use store::Store;

/// A device of the GPU that is allocated to a claim, or prepared for one.
#[derive(Clone)]
pub struct Holder {
    pub device: String,
    /// The claim, as `namespace/name`.
    pub claim: String,
    /// Whether the device is a partition that was created for the claim.
    pub is_on_demand: bool,
    /// Whether the claim has ended, and only its undo is pending.
    pub is_released: bool,
}

/// A GPU that is withdrawn and locked, together with its peers.
pub struct LockedGpu<'a> {
    pub gpu: &'a Gpu,
    pub peers: Vec<&'a Gpu>,
    /// The holders of the GPU and of its peers.
    pub holders: Vec<Holder>,
    pub node: &'a NodeSnapshot,
    pub metadata: &'a NodeMetadata,
    pub store: &'a Store,
    pub events: &'a Events,
}

impl LockedGpu<'_> {
    /// Fails with the name of the first holder for which `blocks` is true.
    pub fn require_no_holder(&self, blocks: impl Fn(&Holder) -> bool) -> Result<(), Fatal> {
        let Some(Holder { device, claim, is_on_demand, .. }) =
            self.holders.iter().find(|holder| blocks(holder))
        else {
            return Ok(());
        };
        Err(format!("claim {claim} has {device}{}", if *is_on_demand { ", on demand" } else { "" }).into())
    }
}

pub trait Operation: Send + Sync {
    /// The reason of the operation's Events.
    fn reason(&self) -> &'static str;

    /// The past participle that messages use for the result, such as "repartitioned".
    fn outcome(&self) -> &'static str;

    /// How long the scheduler's last allocations take to arrive after a withdrawal. With `None`, only prepared claims
    /// count as holders, and the operation starts at once.
    fn settle_time(&self) -> Option<Duration>;

    /// Whether a scan shows that the GPU needs the operation. The GPU is withdrawn for as long as this is true, so the
    /// scan after [`Self::act`] verifies the result and gets the GPU published again.
    fn is_due(&self, gpu: &Gpu, metadata: &NodeMetadata) -> bool;

    /// The UUIDs of the other GPUs that must be withdrawn and locked with a due GPU. `None` leaves the GPU alone for now.
    fn peers(&self, _gpu: &Gpu) -> Option<Vec<String>> {
        Some(Vec::new())
    }

    /// Returns warnings for the operator. A message is not repeated while it stays in the list.
    fn reports(&self, _gpus: &[Gpu], _metadata: &NodeMetadata) -> Vec<String> {
        Vec::new()
    }

    /// Changes the GPU, unless a holder or a process is in the way. If the plugin is killed meanwhile, this is called
    /// again as long as [`Self::is_due`] is true.
    fn act(&self, locked: &LockedGpu<'_>) -> Result<(), Fatal>;
}
