//! What one operation on an idle GPU has to say for itself.

use kubelet_plugin::NodeMetadata;
use node::NodeSnapshot;
use nvidia::{Gpu, MigEditor};
use process::Fatal;
use store::Store;

/// A device of the GPU that is allocated to a claim, or prepared for one.
#[derive(Clone)]
pub struct Holder {
    pub device: String,
    /// Its namespace and name.
    pub claim: String,
}

/// A GPU that is withdrawn and locked.
pub struct LockedGpu<'a> {
    pub gpu: &'a Gpu,
    pub holders: Vec<Holder>,
    pub editor: MigEditor<'a>,
    pub node: &'a NodeSnapshot,
    pub metadata: &'a NodeMetadata,
    pub store: &'a Store,
}

pub trait Operation: Send + Sync {
    /// The reason of its Events.
    fn reason(&self) -> &'static str;

    /// What a GPU is afterwards, such as "repartitioned".
    fn outcome(&self) -> &'static str;

    /// Whether a scan shows that the GPU needs it. The GPU is withdrawn for as long as this holds, so the scan after
    /// [`Self::act`] verifies the result and has the GPU published again.
    fn is_due(&self, gpu: &Gpu, metadata: &NodeMetadata) -> bool;

    /// What to tell the operator. Each message is sent once for as long as it holds.
    fn reports(&self, gpus: &[Gpu], metadata: &NodeMetadata) -> Vec<String>;

    /// The holder that keeps the operation waiting.
    fn obstacle(&self, locked: &mut LockedGpu<'_>) -> Result<Option<Holder>, Fatal>;

    /// Changes the GPU, on which no process runs. After a kill, it is called again if the GPU is still due.
    fn act(&self, locked: &mut LockedGpu<'_>) -> Result<(), Fatal>;
}
