//! One pass that makes the stored slices equal to a pool.

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{Device, ResourceSlice, ResourceSliceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};

use super::changes::{self, Changes};
use super::layout::{Layout, Pool};
use super::limits;
use super::shares::{self, Version};
use crate::{Events, describe};

const NEWEST: Version = (u32::MAX, 0);

pub(super) struct Writer {
    client: Client,
    driver: String,
    node: String,
    /// What the server did with counters when it was last asked.
    layout: Option<Layout>,
    /// The same for taints.
    keeps_taints: bool,
    /// The same for devices that several claims may have.
    keeps_shares: bool,
    pub(super) events: Option<Events>,
    /// Its version, if a pool has depended on that.
    version: Option<Version>,
    /// Whether all of this is to be asked again.
    is_in_doubt: bool,
    /// Specs that the server stored in another form, as sent and as stored. Writing them again
    /// would never end.
    rewritten: Vec<(ResourceSliceSpec, ResourceSliceSpec)>,
}

impl Writer {
    pub(super) fn new(client: &Client, driver: &str, node: &str) -> Self {
        Self {
            client: client.clone(),
            driver: driver.into(),
            node: node.into(),
            layout: None,
            keeps_taints: true,
            keeps_shares: true,
            events: None,
            version: None,
            is_in_doubt: false,
            rewritten: Vec::new(),
        }
    }

    pub(super) fn slices(&self) -> Api<ResourceSlice> {
        Api::all(self.client.clone())
    }

    pub(super) fn selector(&self) -> String {
        format!("spec.driver={},spec.nodeName={}", self.driver, self.node)
    }

    /// Has the next pass ask the server again what it accepts, as after a restart that may be an upgrade.
    pub(super) fn doubt(&mut self) {
        self.is_in_doubt = true;
        self.rewritten.clear();
    }

    /// The same, if the server has another version now. With several replicas, an upgrade interrupts nothing.
    pub(super) async fn doubt_if_upgraded(&mut self) -> bool {
        let is_upgraded =
            self.read_version().await.is_ok_and(|now| self.version.is_some_and(|known| known != now));
        is_upgraded.then(|| self.doubt()).is_some()
    }

    /// Whether the slices have their form because of the server's version.
    pub(super) fn depends_on_version(&self) -> bool {
        self.version.is_some()
    }

    pub(super) async fn sync(&mut self, pool: &Pool) -> Result<(), String> {
        let stored = self
            .slices()
            .list(&ListParams::default().fields(&self.selector()))
            .await
            .map_err(|e| describe(&e))?
            .items;
        let known = self.layout.or(pool.partitionable.is_empty().then_some(Layout::WithoutCounters));
        let needs_version = !pool.partitionable.is_empty() || pool.all_devices().any(shares::is_shared);
        if known
            .filter(|_| !self.is_in_doubt && (self.version.is_some() || !needs_version))
            .is_some_and(|layout| self.changes(&stored, pool, layout).is_ok_and(|c| c == Changes::default()))
        {
            return Ok(());
        }
        // Asked before every change, since the control plane can be upgraded under a running plugin.
        if needs_version {
            self.ask_version(pool).await.map_err(|error| describe(&error))?;
        }
        let layout = self.choose_layout(pool).await.map_err(|error| describe(&error))?;
        self.try_features(pool).await.map_err(|error| describe(&error))?;
        self.is_in_doubt = false;
        let changes = self.changes(&stored, pool, layout)?;
        self.layout = Some(layout).filter(|_| !pool.partitionable.is_empty()).or(self.layout);
        self.make(changes).await.map_err(|error| describe(&error))
    }

    fn changes(&mut self, stored: &[ResourceSlice], pool: &Pool, layout: Layout) -> Result<Changes, String> {
        let mut pool = pool.clone();
        pool.retain(|device| {
            if !self.keeps_shares {
                shares::unshare(device);
            }
            self.keeps_taints || device.taints.is_none()
        });
        let taint = self.keeps_taints.then(|| shares::placeholder_taint(&self.driver));
        shares::adapt(&mut pool, layout, self.version.unwrap_or(NEWEST), taint);
        let wanted = pool.slices(&self.driver, &self.node, layout);
        limits::check(&wanted, layout)?;
        self.rewritten.retain(|(sent, _)| wanted.iter().any(|(_, spec)| spec == sent));
        let as_stored =
            |spec| self.rewritten.iter().find(|(sent, _)| sent == spec).map_or(spec, |(_, stored)| stored);
        Ok(changes::between(stored.to_vec(), &wanted, as_stored))
    }

    /// A version that can't be read counts as the newest.
    async fn read_version(&self) -> kube::Result<Version> {
        let version = self.client.apiserver_version().await?;
        let minor = version.minor.trim_end_matches('+').parse().ok().filter(|_| version.major == "1");
        let patch = version.git_version.split(['.', '-', '+']).nth(2).and_then(|patch| patch.parse().ok());
        Ok(minor.map_or(NEWEST, |minor| (minor, patch.unwrap_or(0))))
    }

    async fn ask_version(&mut self, pool: &Pool) -> kube::Result<()> {
        let version = self.read_version().await?;
        if self.version.replace(version) != Some(version) && shares::loses_shares(pool, version) {
            self.warn(
                "partitionable devices are not offered in shares, so a request for part of one takes all of it: \
                 before Kubernetes 1.36.2 the scheduler would give out overlapping ones"
            );
        }
        Ok(())
    }

    /// With its feature gate off a server accepts counters and drops them, after which overlapping
    /// devices look independent. A dry run shows that before any scheduler can see them.
    async fn choose_layout(&self, pool: &Pool) -> kube::Result<Layout> {
        if pool.partitionable.is_empty() {
            return Ok(Layout::WithoutCounters);
        }
        let is_before_1_35 = self.version.is_some_and(|(minor, _)| minor < 35);
        let layout = if is_before_1_35 { Layout::CountersWithDevices } else { Layout::CountersApart };

        let slices = pool.slices(&self.driver, &self.node, layout);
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

    /// A device whose taint was dropped would look healthy, and one whose shares were would go whole to any request.
    async fn try_features(&mut self, pool: &Pool) -> kube::Result<()> {
        let has_shares = pool.all_devices().any(shares::is_shared);
        if !has_shares && pool.all_devices().all(|device| device.taints.is_none()) {
            return Ok(());
        }
        let device = Device {
            name: "trial".into(),
            taints: Some(vec![shares::placeholder_taint(&self.driver)]),
            allow_multiple_allocations: Some(true),
            ..Default::default()
        };
        let (_, trial) =
            Pool::new(vec![device]).slices(&self.driver, &self.node, Layout::WithoutCounters).remove(0);
        let stored = self.dry_run(trial).await?;
        self.keeps_taints = has_taints(&stored);
        let keeps_shares = !has_shares || stored.devices.iter().flatten().any(shares::is_shared);
        if std::mem::replace(&mut self.keeps_shares, keeps_shares) && !keeps_shares {
            self.warn(
                "no device is offered in shares, so a request for part of one takes all of it: the API server \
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

    async fn dry_run(&self, spec: ResourceSliceSpec) -> kube::Result<ResourceSliceSpec> {
        let metadata = ObjectMeta { generate_name: Some("dry-run-".into()), ..Default::default() };
        let parameters = PostParams { dry_run: true, ..Default::default() };
        Ok(self.slices().create(&parameters, &ResourceSlice { metadata, spec }).await?.spec)
    }

    async fn make(&mut self, changes: Changes) -> kube::Result<()> {
        for slice in changes.delete {
            let unchanged = Preconditions { uid: slice.uid(), resource_version: slice.resource_version() };
            self.slices()
                .delete(&slice.name_any(), &DeleteParams::default().preconditions(unchanged))
                .await?;
        }
        if changes.write.is_empty() {
            return Ok(());
        }
        let (owner, slices) = (self.owner().await?, changes.write.len());
        for mut slice in changes.write {
            slice.metadata.owner_references = Some(vec![owner.clone()]);
            self.write(slice).await?;
        }
        tracing::info!(slices, "published");
        Ok(())
    }

    async fn write(&mut self, slice: ResourceSlice) -> kube::Result<()> {
        let answer = match slice.resource_version() {
            Some(_) => self.slices().replace(&slice.name_any(), &PostParams::default(), &slice).await?,
            None => self.slices().create(&PostParams::default(), &slice).await?,
        };
        if [has_counters, has_taints].iter().any(|has| has(&slice.spec) && !has(&answer.spec)) {
            // Replicas of the API server disagree. This form must not stand, so the next pass asks again.
            self.slices().delete(&slice.name_any(), &DeleteParams::default()).await?;
        } else if answer.spec != slice.spec {
            tracing::warn!("the API server altered slice {}; is a feature gate off?", slice.name_any());
            let [sent, stored] = [slice.spec, answer.spec].map(|spec| changes::at_generation(&spec, 0));
            self.rewritten.retain(|(earlier, _)| *earlier != sent);
            self.rewritten.push((sent, stored));
        }
        Ok(())
    }

    /// Read before each write, since a recreated Node has a new UID.
    async fn owner(&self) -> kube::Result<OwnerReference> {
        let node = Api::<Node>::all(self.client.clone()).get_metadata(&self.node).await?;
        Ok(OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: self.node.clone(),
            uid: node.uid().unwrap_or_default(),
            controller: Some(true),
            block_owner_deletion: None,
        })
    }
}

fn has_counters(spec: &ResourceSliceSpec) -> bool {
    spec.shared_counters.is_some()
        || spec.devices.iter().flatten().any(|device| device.consumes_counters.is_some())
}

fn has_taints(spec: &ResourceSliceSpec) -> bool {
    spec.devices.iter().flatten().any(|device| device.taints.is_some())
}
