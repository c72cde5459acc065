//! Works out one pool's changes, in a form that the cluster's version and feature gates support.

use k8s_openapi::api::resource::v1::{Device, ResourceSlice, ResourceSliceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::PostParams;
use kube::{Api, Client};

use super::changes::{self, Changes, Generations};
use super::error::PublishError;
use super::layout::{self, Layout};
use super::limits;
use super::pool::Pool;
use super::scope::Scope;
use super::shares::{self, Version};
use crate::events::Events;
use crate::request::{RequestError, Step};

const NEWEST: Version = (u32::MAX, 0);

/// Remembers what the API server supports of one pool's features, so that an unchanged pool needs no probing.
pub(super) struct PoolPlanner {
    client: Client,
    scope: Scope,
    name: String,
    events: Option<Events>,
    /// Where counters go. `None` until the pool has had partitionable devices.
    layout: Option<Layout>,
    /// Whether the API server kept taints in the last dry run.
    keeps_taints: bool,
    /// Whether the API server kept `allowMultipleAllocations` in the last dry run.
    keeps_shares: bool,
    /// The API server's version. `None` until the pool has depended on it.
    version: Option<Version>,
    /// Whether the fields above must be probed again even if the pool is unchanged.
    features_are_stale: bool,
    /// Specs that the API server altered, as sent and as stored. Without this list they would be rewritten forever.
    altered: Vec<(ResourceSliceSpec, ResourceSliceSpec)>,
}

impl PoolPlanner {
    pub(super) fn new(client: &Client, scope: &Scope, name: &str, events: Option<Events>) -> Self {
        Self {
            client: client.clone(),
            scope: scope.clone(),
            name: name.into(),
            events,
            layout: None,
            keeps_taints: true,
            keeps_shares: true,
            version: None,
            features_are_stale: false,
            altered: Vec::new(),
        }
    }

    pub(super) fn invalidate_features(&mut self) {
        self.features_are_stale = true;
        self.altered.clear();
    }

    pub(super) fn version(&self) -> Option<Version> {
        self.version
    }

    pub(super) fn record_alteration(&mut self, sent: &ResourceSliceSpec, stored: &ResourceSliceSpec) {
        let [sent, stored] = [sent, stored].map(|spec| changes::at_generation(spec, 0));
        self.altered.retain(|(earlier, _)| *earlier != sent);
        self.altered.push((sent, stored));
    }

    /// The changes that turn this pool's `stored` slices into `pool`. Only reads and dry runs are sent.
    pub(super) async fn plan(
        &mut self,
        stored: &[ResourceSlice],
        pool: &Pool,
    ) -> Result<Changes, PublishError> {
        if self.scope.node.is_some() && pool.node_selector.is_some() {
            return Err(
                self.invalid(format!("pool {} is local to a node, but has a node selector", self.name))
            );
        }
        let known = self.layout.or(pool.partitionable.is_empty().then_some(Layout::WithoutCounters));
        let needs_version = !pool.partitionable.is_empty() || pool.all_devices().any(shares::is_shared);
        if known
            .filter(|_| !self.features_are_stale && (self.version.is_some() || !needs_version))
            .is_some_and(|layout| self.changes(stored, pool, layout).is_ok_and(|c| c == Changes::default()))
        {
            return Ok(Changes::default());
        }
        // Probe before every change, because the control plane can be upgraded under a running plugin.
        if needs_version {
            self.probe_version(pool).await?;
        }
        let layout = self.probe_layout(pool).await?;
        self.probe_taints_and_shares(pool).await?;
        self.features_are_stale = false;
        let changes = self.changes(stored, pool, layout)?;
        self.layout = Some(layout).filter(|_| !pool.partitionable.is_empty()).or(self.layout);
        Ok(changes)
    }

    fn changes(
        &mut self,
        stored: &[ResourceSlice],
        pool: &Pool,
        layout: Layout,
    ) -> Result<Changes, PublishError> {
        let mut pool = pool.clone();
        pool.retain(|device| {
            if !self.keeps_shares {
                shares::unshare(device);
            }
            self.keeps_taints || device.taints.is_none()
        });
        let taint = self.keeps_taints.then(|| shares::placeholder_taint(&self.scope.driver));
        shares::adapt(&mut pool, layout, self.version.unwrap_or(NEWEST), taint);
        let wanted = layout::slices(&self.scope, &self.name, &pool, layout);
        limits::check(&wanted, layout).map_err(|problem| self.invalid(problem))?;
        self.altered.retain(|(sent, _)| wanted.iter().any(|(_, spec)| spec == sent));
        let as_stored =
            |spec| self.altered.iter().find(|(sent, _)| sent == spec).map_or(spec, |(_, stored)| stored);
        let generations =
            if self.scope.node.is_some() { Generations::WhenNeeded } else { Generations::OnEveryChange };
        Ok(changes::between(stored.to_vec(), &wanted, generations, as_stored))
    }

    fn invalid(&self, problem: String) -> PublishError {
        PublishError::InvalidPool { pool: self.name.clone(), problem }
    }

    async fn probe_version(&mut self, pool: &Pool) -> Result<(), RequestError> {
        let version = read_version(&self.client).await?;
        if self.version.replace(version) != Some(version) && shares::loses_shares(pool, version) {
            self.warn(
                "partitionable devices are not published as shares, so a request for part of one takes all of it: \
                 before Kubernetes 1.36.2 the scheduler would give out overlapping ones"
            );
        }
        Ok(())
    }

    /// With its feature gate off, an API server accepts counters and drops them, so overlapping devices would look
    /// independent. A dry run detects that before any scheduler can see the devices.
    async fn probe_layout(&self, pool: &Pool) -> Result<Layout, RequestError> {
        if pool.partitionable.is_empty() {
            return Ok(Layout::WithoutCounters);
        }
        let is_before_1_35 = self.version.is_some_and(|(minor, _)| minor < 35);
        let layout = if is_before_1_35 { Layout::CountersWithDevices } else { Layout::CountersApart };

        let slices = layout::slices(&self.scope, &self.name, pool, layout);
        let reason = match limits::check(&slices, layout) {
            Err(violation) => violation,
            Ok(()) => {
                let spec =
                    slices.into_iter().map(|(_, spec)| spec).find(|spec| spec.shared_counters.is_some());
                if self.dry_run(spec.unwrap_or_default()).await?.shared_counters.is_some() {
                    return Ok(layout);
                }
                "the API server drops their counters; turn on its feature gate DRAPartitionableDevices".into()
            }
        };
        if self.layout != Some(Layout::WithoutCounters) {
            self.warn(&format!(
                "partitionable devices are not published, only devices that don't overlap: {reason}"
            ));
        }
        Ok(Layout::WithoutCounters)
    }

    /// If the API server dropped a taint, the device would look healthy. If it dropped `allowMultipleAllocations`,
    /// a request for a share would get the whole device.
    async fn probe_taints_and_shares(&mut self, pool: &Pool) -> Result<(), RequestError> {
        let has_shares = pool.all_devices().any(shares::is_shared);
        if !has_shares && pool.all_devices().all(|device| device.taints.is_none()) {
            return Ok(());
        }
        let device = Device {
            name: "trial".into(),
            taints: Some(vec![shares::placeholder_taint(&self.scope.driver)]),
            allow_multiple_allocations: Some(true),
            ..Default::default()
        };
        let (_, trial) =
            layout::slices(&self.scope, &self.name, &Pool::new(vec![device]), Layout::WithoutCounters)
                .remove(0);
        let stored = self.dry_run(trial).await?;
        self.keeps_taints = has_taints(&stored);
        let keeps_shares = !has_shares || stored.devices.iter().flatten().any(shares::is_shared);
        if std::mem::replace(&mut self.keeps_shares, keeps_shares) && !keeps_shares {
            self.warn(
                "no device is published as shares, so a request for part of one takes all of it: the API server \
                 drops that field. Turn on the cluster's feature gate DRAConsumableCapacity",
            );
        }
        Ok(())
    }

    fn warn(&self, message: &str) {
        match &self.events {
            Some(events) => events.warn("ClusterFeatureMissing", message),
            None => tracing::warn!("{message}"),
        }
    }

    async fn dry_run(&self, spec: ResourceSliceSpec) -> Result<ResourceSliceSpec, RequestError> {
        let metadata = ObjectMeta { generate_name: Some("dry-run-".into()), ..Default::default() };
        let parameters = PostParams { dry_run: true, ..Default::default() };
        let (api, slice) = (Api::all(self.client.clone()), ResourceSlice { metadata, spec });
        Ok(Step::DryRunSlice.run(api.create(&parameters, &slice)).await?.spec)
    }
}

/// A version that can't be parsed counts as the newest.
pub(super) async fn read_version(client: &Client) -> Result<Version, RequestError> {
    let version = Step::ReadVersion.run(client.apiserver_version()).await?;
    let minor = version.minor.trim_end_matches('+').parse().ok().filter(|_| version.major == "1");
    let patch = version.git_version.split(['.', '-', '+']).nth(2).and_then(|patch| patch.parse().ok());
    Ok(minor.map_or(NEWEST, |minor| (minor, patch.unwrap_or(0))))
}

pub(super) fn has_taints(spec: &ResourceSliceSpec) -> bool {
    spec.devices.iter().flatten().any(|device| device.taints.is_some())
}
