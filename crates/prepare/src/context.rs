//! The settings and handles that every step of preparing or releasing a claim can use.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cdi::SpecDir;
use kubelet_plugin::{Claims, Events, OwnNode};
use model::devices::{Bus, MpsForShares, Shares};
use model::faults::{Checked, Faults};
use model::record::Record;
use node::containers::Containers;
use node::device_plugins::{DevicePluginFinder, DevicePlugins};
use node::specs::{BaseSpec, GrantHook};
use node::vfio::{Features, Rebinder};
use node::{FabricManager, NodeSnapshot, NodeState};
use store::{DomainClaims, Lock, Store};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::error::Error;

/// How long to wait for the first scan. The kubelet gives a call 45 s, and an error with a reason is more useful than
/// its timeout.
const FIRST_SCAN_LIMIT: Duration = Duration::from_secs(30);

/// The operator's settings for partitioning and sharing.
#[derive(Clone, Copy)]
pub struct Policy {
    /// Whether MIG partitions are created on demand for claims.
    pub on_demand: bool,
    pub allows_time_slicing: bool,
    pub allows_mps: bool,
    pub shares: Shares,
    pub mps_for_shares: MpsForShares,
    /// Whether claims in different namespaces may share an MPS daemon.
    pub mps_across_namespaces: bool,
    /// Whether claims may set a GPU's power limit and lock its clocks.
    pub allows_power_settings: bool,
    /// The highest graphics clock that a claim may lock.
    pub max_graphics_mhz: Option<u32>,
    /// Whether the driver enforces each share's memory.
    pub hard_memory_limits: bool,
    /// Whether a device must be clean before its next pod gets it.
    pub checks_hand_over: bool,
    /// Whether a new claim's containers get files that describe their devices.
    pub device_metadata: bool,
    pub bus_features: Features,
}

/// One driver's handles to the node and the cluster.
pub struct Context {
    pub node_name: String,
    pub policy: Policy,
    /// The namespaces whose pods may use any GPU without a claim.
    pub exempt_namespaces: Vec<String>,
    pub store: Store,
    pub specs: SpecDir,
    pub base: BaseSpec,
    pub grant_hook: GrantHook,
    /// The path of the installed hook that sets a container up.
    pub setup_hook: PathBuf,
    pub daemons: mps::Directory,
    /// The directory of the node's `nvidia-imex`, if gpu-dra runs that daemon.
    pub imex_daemon: Option<imex::Directory>,
    /// The records of the claims for ComputeDomains, which another process prepares.
    pub domain_claims: DomainClaims,
    pub kernel: nvidia::Kernel,
    pub containers: Containers,
    /// `None` if the operator has chosen to ignore device plugins.
    pub device_plugins: Option<Arc<DevicePluginFinder>>,
    pub states: watch::Receiver<NodeState>,
    /// A scan updates this before it updates `states`.
    pub buses: watch::Receiver<Arc<Bus>>,
    pub rebinder: Rebinder,
    pub fabric_manager: FabricManager,
    pub faults: watch::Receiver<Faults>,
    pub checked: watch::Receiver<Checked>,
    pub claims: Claims,
    pub own_node: OwnNode,
    pub events: Events,
}

impl Context {
    /// Returns the latest snapshot of the node, waiting for the first scan if necessary.
    pub async fn node(&self) -> Result<Arc<NodeSnapshot>, Error> {
        let mut states = self.states.clone();
        let has_scanned = states.wait_for(|state| !matches!(state, NodeState::Unknown));
        let _ = tokio::time::timeout(FIRST_SCAN_LIMIT, has_scanned).await;
        match &*states.borrow() {
            NodeState::Ready(node) => Ok(node.clone()),
            NodeState::Unavailable(reason) | NodeState::Maintenance(reason) => {
                Err(Error::Unavailable(reason.clone()))
            }
            NodeState::Unknown => Err(Error::Unavailable("the plugin is still scanning for them".into())),
        }
    }

    pub fn bus(&self) -> Arc<Bus> {
        self.buses.borrow().clone()
    }

    /// Runs `work` on a blocking thread. The claim stays locked until `work` returns, even if the caller is cancelled.
    pub(crate) async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        lock: &Arc<Lock>,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (lock, context, span) = (lock.clone(), self.clone(), tracing::Span::current());
        let finished = spawn_blocking(move || {
            let _held = (lock, span.enter());
            work(&context)
        });
        finished.await.map_err(|_| Error::Bug)?
    }

    /// Whether a claim may still be in use on this node. This includes a Go driver claim that could not be taken over.
    pub fn may_hold(&self, uid: &str) -> bool {
        self.store.takeover.is_due() || self.store.claims.has(uid) || self.containers.kubelet_may_know(uid)
    }

    /// The claims that hold any part of a GPU and have not ended, each with the pods that use it now.
    pub fn holders_of(&self, gpu: &str) -> Result<Vec<Record>, store::Error> {
        let mut records = self.store.claims.records_on(gpu)?;
        records.retain(|record| !self.store.pending_releases.contains(&record.uid));
        if !records.is_empty() {
            self.containers.update_pods(&mut records);
        }
        Ok(records)
    }

    /// Whether the GPU is being reset, or was when `node` was scanned. Such a scan may lack the GPU's partitions.
    pub(crate) fn is_in_reset(&self, gpu: &str, node: Option<&NodeSnapshot>) -> Result<bool, store::Error> {
        let Some(node) = node else {
            return self.store.repairs.is_under_way(gpu, &self.kernel.driver_load());
        };
        Ok(self.store.repairs.is_under_way(gpu, &node.driver_load)?
            || self.store.restores.latest(gpu).as_ref() != node.restores.get(gpu))
    }

    pub fn find_device_plugins(&self) -> DevicePlugins {
        self.device_plugins.as_ref().map(|finder| finder.find()).unwrap_or_default()
    }

    pub(crate) fn boot_id(&self) -> String {
        self.kernel.boot_id().unwrap_or_default()
    }
}
