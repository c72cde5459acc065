//! The trait that each operation on an idle GPU implements.

use kubelet_plugin::NodeMetadata;
use node::NodeSnapshot;
use nvidia::{Gpu, Mig, MigEditor};
use process::Fatal;
use store::Store;

/// A device of the GPU that is allocated to a claim, or prepared for one.
#[derive(Clone)]
pub struct Holder {
    pub device: String,
    /// The claim, as `namespace/name`.
    pub claim: String,
}

/// A GPU that is withdrawn and locked.
pub struct LockedGpu<'a> {
    pub gpu: &'a Gpu,
    pub holders: Vec<Holder>,
    pub editor: MigEditor<'a>,
    /// The first read of the GPU's partitions, so that an operation acts on what it has checked.
    pub mig: Option<Mig>,
    pub node: &'a NodeSnapshot,
    pub metadata: &'a NodeMetadata,
    pub store: &'a Store,
}

pub trait Operation: Send + Sync {
    /// The reason of the operation's Events.
    fn reason(&self) -> &'static str;

    /// The past participle that messages use for the result, such as "repartitioned".
    fn outcome(&self) -> &'static str;

    /// Whether a scan shows that the GPU needs the operation. The GPU is withdrawn for as long as this is true, so the
    /// scan after [`Self::act`] verifies the result and gets the GPU published again.
    fn is_due(&self, gpu: &Gpu, metadata: &NodeMetadata) -> bool;

    /// Returns warnings for the operator. A message is not repeated while it stays in the list.
    fn reports(&self, gpus: &[Gpu], metadata: &NodeMetadata) -> Vec<String>;

    /// Returns a holder that blocks the operation, if there is one.
    fn obstacle(&self, locked: &mut LockedGpu<'_>) -> Result<Option<Holder>, Fatal>;

    /// Changes the GPU, on which no process is running. If the plugin is killed meanwhile, this is called again as long
    /// as [`Self::is_due`] is true.
    fn act(&self, locked: &mut LockedGpu<'_>) -> Result<(), Fatal>;
}
