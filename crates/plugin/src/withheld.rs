//! Lists the GPUs that can't be allocated in an annotation of the Node, so that `status` shows them with their reasons.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use api::cluster::withheld::{self, ANNOTATION, Withheld, WithheldGpu};
use kubelet_plugin::{OwnNode, Pool, RequestError};
use model::LogOnce;
use model::devices::{Bus, gpu_name, is_on};
use model::faults::Faults;
use node::NodeState;
use nvidia::{Gpu, Kernel, PciAddress, PciDetails, PciDriver};
use process::Fatal;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::upgrade_spread::WAITING;

/// A list must have lasted this long, so that a start or a hand-over costs no write. It also paces the retries.
const SETTLE_TIME: Duration = Duration::from_secs(3);
/// The first health check may take that long on GPUs that are not in persistence mode, and so may a new driver's turn.
const FIRST_CHECK_TIME: Duration = Duration::from_secs(60);
pub const UNCHECKED: &str = "its health has not been checked yet";
const MAX_REASON_CHARS: usize = 300;

/// Why a GPU that answers is kept out of the pool, by its UUID.
pub type Withdrawals = BTreeMap<String, (Withheld, String)>;

/// What NVML last said about a GPU, for the time in which it can't be asked.
#[derive(Clone)]
struct Identity {
    name: String,
    uuid: Option<String>,
    product: Option<String>,
}

#[derive(Default)]
pub struct Lister {
    known: BTreeMap<PciAddress, Identity>,
}

pub struct Sources<'a> {
    pub kernel: &'a Kernel,
    pub state: &'a NodeState,
    pub bus: &'a Bus,
    pub faults: &'a Faults,
    pub pool: &'a Pool,
    pub withdrawals: &'a Withdrawals,
    /// The Node's annotations, in which an earlier plugin may have left identities.
    pub annotations: &'a BTreeMap<String, String>,
}

impl Lister {
    pub fn list(&mut self, sources: &Sources<'_>) -> Vec<WithheldGpu> {
        let node = sources.state.ready();
        let seen = Vec::from_iter(node.iter().flat_map(|node| node.known_gpus()));
        for WithheldGpu { name, pci_address, uuid, product, .. } in
            withheld::read(sources.annotations).unwrap_or_default()
        {
            if let Some(address) = pci_address.and_then(|text| text.parse().ok()) {
                self.known.entry(address).or_insert(Identity { name, uuid, product });
            }
        }
        self.known.extend(seen.iter().filter_map(|gpu| Some((gpu.pci_address?, Identity::of(gpu)))));

        let mut listed = Vec::from_iter(
            seen.iter()
                .filter_map(|gpu| Some(Identity::of(gpu).entry(gpu.pci_address, sources.of_seen(gpu)?))),
        );
        let is_unseen = |address: &PciAddress| {
            seen.iter().all(|gpu| gpu.pci_address != Some(*address))
                && node.is_none_or(|node| !node.foreign.contains(address))
        };
        // A GPU that has fallen off the bus may be gone from sysfs.
        let faulty = self.known.iter().filter(|(_, own)| sources.fault_of(own.uuid.as_deref()).is_some());
        let addresses = sources.kernel.pci_addresses().into_iter().chain(faulty.map(|(address, _)| *address));
        for address in BTreeSet::from_iter(addresses.filter(is_unseen)) {
            let details = sources.kernel.pci_details(address);
            let identity = self.identity(address, details.as_ref(), sources.kernel);
            let cause = sources.of_unseen(address, identity.uuid.as_deref(), details.as_ref());
            listed.extend(cause.map(|cause| identity.entry(Some(address), cause)));
        }
        listed
    }

    /// A GPU that NVML has never shown gets the product name of a card of the same model, or else the PCI bus's.
    fn identity(&self, address: PciAddress, details: Option<&PciDetails>, kernel: &Kernel) -> Identity {
        self.known.get(&address).cloned().unwrap_or_else(|| {
            let model = |address| kernel.pci_details(address).map(|details| details.device_id);
            let twin =
                self.known.iter().find(|(other, _)| model(**other) == details.map(|own| own.device_id));
            let product = twin
                .and_then(|(_, twin)| twin.product.as_deref())
                .or(details.and_then(|own| own.product_name()));
            Identity { name: address.to_string(), uuid: None, product: product.map(String::from) }
        })
    }
}

impl Identity {
    fn of(gpu: &Gpu) -> Self {
        Self { name: gpu_name(gpu), uuid: Some(gpu.uuid.clone()), product: gpu.product_name.clone() }
    }

    fn entry(self, address: Option<PciAddress>, (state, reason): (Withheld, String)) -> WithheldGpu {
        let (Self { name, uuid, product }, reason) = (self, reason.chars().take(MAX_REASON_CHARS).collect());
        WithheldGpu {
            name,
            pci_address: address.map(|address| address.to_string()),
            uuid,
            product,
            state,
            reason,
        }
    }
}

impl Sources<'_> {
    fn of_seen(&self, gpu: &Gpu) -> Option<(Withheld, String)> {
        let is_published = self.publishes(|device| is_on(device, gpu)) || self.is_for_vms(gpu.pci_address);
        let reason = match gpu.mig.enabled && gpu.partitions.is_empty() {
            true => "it is in MIG mode, and has no partition",
            false => "it is not clean, or a claim's release is pending; the Node's Events say which",
        };
        (self.fault_of(Some(&gpu.uuid)))
            .or(self.withdrawals.get(&gpu.uuid).cloned())
            .or((!is_published).then(|| (Withheld::Unavailable, reason.into())))
    }

    fn of_unseen(
        &self,
        address: PciAddress,
        uuid: Option<&str>,
        details: Option<&PciDetails>,
    ) -> Option<(Withheld, String)> {
        let driver = details.and_then(|own| own.driver.as_ref());
        Some(match self.state {
            NodeState::Maintenance(cause) => (Withheld::Maintenance, cause.clone()),
            NodeState::Ready(node) if node.excluded.contains(&address) => {
                (Withheld::Excluded, format!("the annotation {} names it", model::overrides::EXCLUDE))
            }
            _ if let Some(fault) = self.fault_of(uuid) => fault,
            _ if self.is_for_vms(Some(address)) => return None,
            _ if let Some(driver) = driver.filter(|driver| PciDriver::reserves_for_vms(driver)) => {
                (Withheld::Unavailable, format!("it is bound to {}", driver.name()))
            }
            NodeState::Unavailable(cause) => (Withheld::Unhealthy, cause.clone()),
            _ => (Withheld::Unhealthy, "it is on the PCI bus, but NVML does not show it".into()),
        })
    }

    fn fault_of(&self, uuid: Option<&str>) -> Option<(Withheld, String)> {
        let fault = self.faults.iter().find(|fault| Some(fault.location.gpu.as_str()) == uuid)?;
        Some((Withheld::Unhealthy, fault.cause.to_string()))
    }

    fn is_for_vms(&self, address: Option<PciAddress>) -> bool {
        address
            .and_then(|address| self.bus.at(address))
            .is_some_and(|own| self.publishes(|device| device == own.name))
    }

    fn publishes(&self, is_it: impl Fn(&str) -> bool) -> bool {
        let grouped = self.pool.partitionable.iter().flat_map(|group| &group.devices);
        self.pool.devices.iter().chain(grouped).any(|device| is_it(&device.name))
    }
}

/// Keeps the annotation equal to the latest list, which is `None` until the first scan.
pub async fn annotate(
    mut own_node: OwnNode,
    mut lists: watch::Receiver<Option<Vec<WithheldGpu>>>,
) -> Result<Infallible, Fatal> {
    let mut failures = LogOnce::default();
    loop {
        let present =
            own_node.metadata.borrow_and_update().as_ref().map(|own| withheld::read(&own.annotations).ok());
        let wanted = lists.borrow_and_update().clone();
        let Some(wanted) =
            wanted.filter(|wanted| present.is_some_and(|present| present.as_ref() != Some(wanted)))
        else {
            tokio::select! {
                changed = lists.changed() => changed?,
                changed = own_node.metadata.changed() => changed?,
            }
            continue;
        };
        let is_starting = wanted.iter().any(|gpu| [UNCHECKED, WAITING].contains(&gpu.reason.as_str()));
        tokio::select! {
            changed = lists.changed() => changed?,
            () = sleep(if is_starting { FIRST_CHECK_TIME } else { SETTLE_TIME }) => {
                let failure = write(&own_node, &wanted).await.err().map(|cause| cause.to_string());
                for cause in failures.new_messages(failure.iter().cloned().collect()) {
                    tracing::warn!("`status` will miss this node's withheld GPUs: {cause}");
                }
                // The watch needs a moment to show the write, and a missing right won't come soon.
                sleep(if failure.is_some() { 10 * SETTLE_TIME } else { SETTLE_TIME / 3 }).await;
            }
        }
    }
}

pub async fn write(own_node: &OwnNode, gpus: &[WithheldGpu]) -> Result<(), RequestError> {
    let text = (!gpus.is_empty()).then(|| json!(gpus).to_string());
    own_node.patch_metadata(json!({"annotations": {ANNOTATION: text}})).await
}
