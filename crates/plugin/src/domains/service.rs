//! Prepares and unprepares claims for ComputeDomains.
//!
//! No step between the writes of a claim's record and its CDI spec waits, so a cancelled call leaves both or neither.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use api::ChannelConfig;
use kube::api::ListParams;
use kubelet_plugin::{Allocation, ClaimRef, PreparedDevice, describe};
use model::DriverName;
use model::domains::names::DOMAIN_KEY;
use model::domains::{Assignment, DomainClaim, DomainDevice, Shared};
use model::record::{HeldMetadata, Pod};
use node::device_metadata::check_names;
use node::host::cri::CdiCheck;
use node::specs::domains::{self, GoClaims};
use node::{DeviceNode, NodeSnapshot, NodeState};
use nvidia::Fabric;
use process::Fatal;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::announce::ticket;
use super::context::Context;
use super::daemon::check_hosts_daemon;
use super::settings::Daemon;
use crate::metrics::Metrics;

const DRIVER: DriverName = DriverName::COMPUTE_DOMAIN;
const RETRY: Duration = Duration::from_millis(250);
/// The pause before NVML is started again for the fabric's state.
const FABRIC_RETRY: Duration = Duration::from_secs(3);
/// The most channels that `All` gives a container. Each is a device node in the claim's CDI spec.
const MAX_CHANNELS: u32 = 4096;

pub struct Service {
    pub context: Arc<Context>,
    pub cdi_check: Option<CdiCheck>,
    pub metrics: Arc<Metrics>,
}

/// A device of a claim, with the channel that the controller has given its domain.
struct Granted {
    device: DomainDevice,
    wants_all: bool,
}

impl kubelet_plugin::Driver for Service {
    type Error = Fatal;

    async fn prepare(&self, claim: &ClaimRef) -> Result<Vec<PreparedDevice>, Fatal> {
        self.metrics.prepare.measure(self.prepare_claim(claim)).await
    }

    async fn unprepare(&self, claim: &ClaimRef) -> Result<(), Fatal> {
        self.metrics.unprepare.measure(self.unprepare_claim(&claim.uid)).await
    }
}

impl Service {
    async fn prepare_claim(&self, claim: &ClaimRef) -> Result<Vec<PreparedDevice>, Fatal> {
        let (context, settings) = (&*self.context, &self.context.settings);
        let deadline = Instant::now() + settings.device_wait_time;
        let _lock = settings.claims.locks.claim(&claim.uid).await?;
        // A restarted kubelet prepares its running claims again, which must work whatever is down now.
        if let Ok(Some(record)) = settings.claims.record(&claim.uid).read()
            && record.boot_id == context.boot_id()
            && !record.has_ended
        {
            let node = context.states.borrow().shared();
            node.map(|node| context.write_spec(&record, &node)).transpose()?;
            return Ok(self.prepared(&record));
        }
        let allocation = context.claims.allocation(claim).await?;
        if context.go_claims().uids()?.contains(&claim.uid) {
            let results = DRIVER.results_in(&allocation.devices);
            return Ok(results
                .map(|own| self.device(&own.request, &own.device, GoClaims::ids(&claim.uid, &own.device)))
                .collect());
        }
        if let Some(check) = &self.cdi_check {
            check.refusal().await.map_or(Ok(()), Err)?;
        }
        let granted = self.grant(claim, &allocation).await?;
        loop {
            let (problem, pause) = match self.check_the_node().await {
                Ok(node) => match self.check_the_fabric(&node).await? {
                    Some(problem) => (problem, FABRIC_RETRY),
                    None => {
                        let record = self.record(claim, &allocation, &granted, &node)?;
                        let Some(problem) = self.commit(&record, &node)? else {
                            return Ok(self.prepared(&record));
                        };
                        (problem, 4 * RETRY)
                    }
                },
                Err(problem) => (problem, RETRY),
            };
            if Instant::now() >= deadline {
                return Err(format!("this node is not ready for ComputeDomains: {problem}").into());
            }
            sleep(pause).await;
        }
    }

    /// Looks up each device's domain. The claim's config only names the domain, since any tenant can write one.
    async fn grant(&self, claim: &ClaimRef, allocation: &Allocation) -> Result<Vec<Granted>, Fatal> {
        let (settings, mut granted) = (&self.context.settings, Vec::new());
        for result in DRIVER.results_in(&allocation.devices) {
            if result.pool != settings.node_name || !result.device.starts_with("channel-") {
                return Err(format!("{}/{} is not a channel of this node", result.pool, result.device).into());
            }
            let configs = allocation.devices.config.as_deref().unwrap_or_default();
            let ChannelConfig { domain, wants_all } =
                ChannelConfig::for_request(DRIVER.0, configs, &result.request)?.ok_or(
                    "the claim has no ComputeDomainChannelConfig; make it from a ComputeDomain's template",
                )?;
            let channel = self.channel_of(&domain, &claim.namespace).await?;
            if wants_all && !settings.all_channels_namespaces.contains(&claim.namespace) {
                return Err(model::domains::names::all_is_refused(&claim.namespace).into());
            }
            let (request, name) = (result.request.clone(), result.device.clone());
            let channels = channel..channel.saturating_add(1);
            granted.push(Granted { device: DomainDevice { request, name, domain, channels }, wants_all });
        }
        Ok(granted)
    }

    async fn channel_of(&self, domain: &str, namespace: &str) -> Result<u32, Fatal> {
        let (maps, own) =
            (self.context.config_maps(), ListParams::default().labels(&format!("{DOMAIN_KEY}={domain}")));
        let listed = timeout(self.context.settings.api_timeout, maps.list(&own))
            .await
            .map_or(Err("no answer in time".into()), |listed| listed.map_err(|error| describe(&error)))
            .map_err(|cause| format!("cannot read the ComputeDomain's channel: {cause}"))?;
        let assignments = listed.items.iter().filter_map(Assignment::from_config_map);
        let found = assignments.filter(|own| own.is_of(domain)).min_by_key(|own| own.channel);
        // Another namespace's domain gets the same answer as none, so that a tenant learns nothing about it.
        match found.and_then(|own| Some((own.channel, own.owner.filter(|owner| owner.namespace == namespace)?))) {
            None => Err(format!(
                "the namespace {namespace} has no ComputeDomain with the UID {domain} that has a channel. A claim \
                 must be in its domain's namespace"
            )),
            Some((_, owner)) if owner.is_deleted => Err(format!("the ComputeDomain {} is deleted", owner.name)),
            Some((_, owner)) if owner.has_go_pods => Err(format!(
                "pods of the ComputeDomain {} still run under the Go driver, and a new pod could not reach them. It \
                 starts when they have all ended",
                owner.name
            )),
            Some((channel, _)) => Ok(channel),
        }
        .map_err(Into::into)
    }

    /// Returns a problem unless the fabric is usable or absent, and is still as the scan saw it.
    async fn check_the_fabric(&self, node: &Arc<NodeSnapshot>) -> Result<Option<String>, Fatal> {
        if node.fabric() == Fabric::Absent && !node.inventory.gpus.iter().any(|gpu| gpu.has_fabric) {
            return Ok(None);
        }
        let own = node.clone();
        let now = spawn_blocking(move || own.fabric_now()).await?;
        if now != node.inventory.fabric {
            self.context.is_scan_stale.store(true, Ordering::Relaxed);
            return Ok(Some(format!("its fabric has just changed, and now {now}")));
        }
        Ok((!matches!(node.fabric(), Fabric::Ready(_) | Fabric::Absent)).then(|| now.to_string()))
    }

    async fn check_the_node(&self) -> Result<Arc<NodeSnapshot>, String> {
        let (settings, state) = (&self.context.settings, self.context.states.borrow().clone());
        let report = settings.imex.node_report.read().map_err(|error| error.to_string())?;
        let node = match state {
            NodeState::Unavailable(cause) | NodeState::Maintenance(cause) => return Err(cause),
            NodeState::Ready(node) if let Some(report) = report => report.problem.map_or(Ok(node), Err)?,
            _ => return Err("the plugin is still scanning the node".into()),
        };
        if let (Daemon::OfTheHost(socket), Fabric::Ready(_)) = (&settings.daemon, node.fabric()) {
            check_hosts_daemon(&node, socket).await?;
        }
        Ok(node)
    }

    fn record(
        &self,
        claim: &ClaimRef,
        allocation: &Allocation,
        granted: &[Granted],
        node: &NodeSnapshot,
    ) -> Result<DomainClaim, Fatal> {
        let count = node.inventory.channels.map_or(0, |channels| channels.count);
        let channels = |Granted { device, wants_all }: &Granted| -> Result<Range<u32>, String> {
            match device.channels.start {
                _ if node.fabric() == Fabric::Absent => Ok(0..0),
                own if own >= count => Err(format!(
                    "the ComputeDomain has IMEX channel {own}, but this node's driver has only {count} channels; raise \
                     NVreg_ImexChannelCount"
                )),
                _ if *wants_all && count > MAX_CHANNELS => Err(format!(
                    "allocationMode All supports {MAX_CHANNELS} channels, and the driver has {count}"
                )),
                _ => Ok(if *wants_all { 0..count } else { device.channels.clone() }),
            }
        };
        let device =
            |granted: &Granted| Ok(DomainDevice { channels: channels(granted)?, ..granted.device.clone() });
        let metadata = || {
            let requests = granted.iter().map(|granted| granted.device.request.as_str());
            let pod_claim_name = check_names(allocation.pod_claim_name.as_deref(), requests)?;
            let attributes = ticket(0).attributes.unwrap_or_default();
            Ok::<_, String>(HeldMetadata { pod_claim_name, attributes, ..Default::default() })
        };
        Ok(DomainClaim {
            uid: claim.uid.clone(),
            namespace: claim.namespace.clone(),
            name: claim.name.clone(),
            boot_id: self.context.boot_id(),
            pods: allocation
                .pods
                .iter()
                .map(|pod| Pod { name: pod.name.clone(), uid: pod.uid.clone() })
                .collect(),
            devices: granted.iter().map(device).collect::<Result<_, String>>()?,
            has_ended: false,
            metadata: self.context.settings.device_metadata.then(metadata).transpose()?,
        })
    }

    /// Writes the record and the CDI spec. Returns a problem that may pass, and then leaves neither.
    fn commit(&self, record: &DomainClaim, node: &NodeSnapshot) -> Result<Option<String>, Fatal> {
        let (context, settings) = (&*self.context, &self.context.settings);
        // The controller never gives out a channel that may be in use, unless its ConfigMaps were deleted.
        let others: Result<Vec<_>, _> =
            settings.claims.uids()?.iter().map(|uid| settings.claims.read(uid)).collect();
        let conflicts = |other: &DomainClaim| {
            let collides =
                |(domain, channel)| record.own_channels().any(|own| own.1 == channel && own.0 != domain);
            other.boot_id == record.boot_id && other.own_channels().any(collides)
        };
        if others?.iter().flatten().any(conflicts) {
            return Ok(Some("a container of another ComputeDomain still has this domain's channel".into()));
        }
        let file = settings.claims.record(&record.uid);
        let earlier = file.read().ok().flatten();
        file.write(record)?;
        let problem = match (&settings.daemon, &node.fabric()) {
            (Daemon::Own(_), Fabric::Ready(clique)) => settings.imex.require_ready(clique).err(),
            _ => None,
        };
        let written = problem.is_none().then(|| context.write_spec(record, node)).transpose();
        if !matches!(written, Ok(Some(()))) {
            earlier.map_or_else(|| file.remove(), |earlier| file.write(&earlier))?;
            return written.map(|_| problem);
        }
        // A runtime needs the host's node for a container in a user namespace.
        for (channels, (_, number)) in
            node.inventory.channels.iter().flat_map(|all| record.own_channels().map(move |own| (all, own)))
        {
            let failure =
                node.make_in_dev_root(&DeviceNode::channel(channels.major, number), &settings.host.kernel());
            failure.inspect(|failure| tracing::warn!("{failure}"));
        }
        Ok(None)
    }

    fn prepared(&self, record: &DomainClaim) -> Vec<PreparedDevice> {
        let device = |own: &DomainDevice| {
            let id = record.has_edits().then(|| domains::id(&record.uid, &own.name));
            self.device(&own.request, &own.name, id.into_iter().collect())
        };
        record.devices.iter().map(device).collect()
    }

    fn device(&self, request: &str, name: &str, cdi_ids: Vec<String>) -> PreparedDevice {
        let pool = self.context.settings.node_name.clone();
        PreparedDevice { request: request.into(), pool, device: name.into(), cdi_ids, share_id: None }
    }

    /// The kubelet may unprepare a force-deleted pod that still runs. Its record then stays, and so does its channel.
    async fn unprepare_claim(&self, uid: &str) -> Result<(), Fatal> {
        let (context, claims) = (&*self.context, &self.context.settings.claims);
        let _lock = claims.locks.claim(uid).await?;
        context.remove_spec(uid)?;
        let file = claims.record(uid);
        let ended = match claims.read(uid)?.filter(DomainClaim::has_channels) {
            Some(mut record) => {
                let identity = record.identity();
                let pods = context.containers.running_pods_of(&identity).await;
                // The kubelet is about to forget the pods that joined the claim after its prepare.
                record.pods.extend(pods.iter().flat_map(|pods| pods.unrecorded_pods(&identity)));
                pods.is_none_or(|pods| pods.may_run(&identity))
                    .then_some(DomainClaim { has_ended: true, ..record })
            }
            None => None,
        };
        ended.map_or_else(|| file.remove(), |ended| file.write(&ended))?;
        context.leftovers.notify_one();
        Ok(())
    }
}
