//! One pass that makes the stored slices equal to the pools.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{ResourceSlice, ResourceSliceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};

use super::error::PublishError;
use super::planner::{self, PoolPlanner};
use super::pool::Pools;
use super::scope::Scope;
use crate::events::Events;
use crate::request::{RequestError, Step};

/// Writes a driver's ResourceSlices, one pass at a time. It has no watch, retries or timeouts.
///
/// Most drivers want [`Publisher`](crate::Publisher), which adds those. Use the writer directly if the pools depend
/// on the stored slices: [`list`](Self::list) them, compute the pools, and [`apply`](Self::apply) both.
pub struct SliceWriter {
    client: Client,
    scope: Scope,
    pub(super) events: Option<Events>,
    /// By pool name.
    planners: BTreeMap<String, PoolPlanner>,
}

/// A change that [`SliceWriter::apply`] has just made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress<'a> {
    /// One slice was deleted.
    Deleted {
        /// The pool that the slice was in.
        pool: &'a str,
    },
    /// A pool's new and changed slices were written.
    Published {
        /// The pool's name.
        pool: &'a str,
        /// How many slices were written.
        slices: usize,
    },
}

impl SliceWriter {
    /// A writer for the driver's slices on one node. The Node object becomes their owner.
    pub fn for_node(client: &Client, driver: &str, node: &str) -> Self {
        Self::new(client, Scope::new(driver, Some(node)))
    }

    /// A writer for the driver's slices that have no `nodeName`. They get no owner.
    pub fn for_cluster(client: &Client, driver: &str) -> Self {
        Self::new(client, Scope::new(driver, None))
    }

    fn new(client: &Client, scope: Scope) -> Self {
        Self { client: client.clone(), scope, events: None, planners: BTreeMap::new() }
    }

    /// The field selector that matches this writer's slices, for a watch.
    pub fn field_selector(&self) -> String {
        self.scope.field_selector()
    }

    /// Lists this writer's slices from the API server. A cache could be behind the writer's own changes.
    pub async fn list(&self) -> Result<Vec<ResourceSlice>, RequestError> {
        let own = ListParams::default().fields(&self.field_selector());
        Ok(Step::ListSlices.run(self.api().list(&own)).await?.items)
    }

    /// Turns the `stored` slices into those of `pools` with the fewest writes, and calls `report` as it goes.
    ///
    /// A slice in `stored` that no pool needs is deleted. To leave a pool as it is, omit it from both arguments.
    /// If another writer has changed a slice since it was listed, the request for that slice fails with a conflict.
    pub async fn apply(
        &mut self,
        stored: Vec<ResourceSlice>,
        pools: &Pools,
        mut report: impl FnMut(Progress<'_>),
    ) -> Result<(), PublishError> {
        self.planners.retain(|name, _| pools.contains_key(name));
        let mut by_pool = BTreeMap::<String, Vec<ResourceSlice>>::new();
        stored
            .into_iter()
            .for_each(|slice| by_pool.entry(slice.spec.pool.name.clone()).or_default().push(slice));

        let (mut deletions, mut writes, mut first_invalid) = (Vec::new(), Vec::new(), None);
        for (name, pool) in pools {
            let new_planner = || PoolPlanner::new(&self.client, &self.scope, name, self.events.clone());
            let planner = self.planners.entry(name.clone()).or_insert_with(new_planner);
            match planner.plan(&by_pool.remove(name).unwrap_or_default(), pool).await {
                Ok(changes) => {
                    deletions.extend(changes.delete);
                    writes.extend((!changes.write.is_empty()).then_some((name, changes.write)));
                }
                Err(invalid @ PublishError::InvalidPool { .. }) => drop(first_invalid.get_or_insert(invalid)),
                Err(error) => return Err(error),
            }
        }

        // Deletions come first: a slice can't move to another pool, so its name must be free before it is reused.
        for slice in deletions.into_iter().chain(by_pool.into_values().flatten()) {
            let unchanged = Preconditions { uid: slice.uid(), resource_version: slice.resource_version() };
            self.delete(&slice, &DeleteParams::default().preconditions(unchanged)).await?;
            report(Progress::Deleted { pool: &slice.spec.pool.name });
        }
        let owner = if writes.is_empty() { None } else { self.owner().await? };
        for (pool, slices) in writes {
            let count = slices.len();
            for mut slice in slices {
                if let Some(owner) = &owner {
                    slice.metadata.owner_references = Some(vec![owner.clone()]);
                }
                self.write(slice).await?;
            }
            report(Progress::Published { pool, slices: count });
        }
        first_invalid.map_or(Ok(()), Err)
    }

    pub(super) fn api(&self) -> Api<ResourceSlice> {
        Api::all(self.client.clone())
    }

    pub(super) fn node(&self) -> Option<&str> {
        self.scope.node.as_deref()
    }

    /// Makes the next pass probe the API server's features again. An outage may have been an upgrade.
    pub(super) fn invalidate_features(&mut self) {
        self.planners.values_mut().for_each(PoolPlanner::invalidate_features);
    }

    /// Whether the form of any pool's slices depends on the API server's version.
    pub(super) fn depends_on_version(&self) -> bool {
        self.planners.values().any(|planner| planner.version().is_some())
    }

    /// Whether the API server's version differs from the one that a pool was planned for.
    pub(super) async fn version_has_changed(&self) -> bool {
        let mut planned_for = self.planners.values().filter_map(PoolPlanner::version);
        planner::read_version(&self.client).await.is_ok_and(|now| planned_for.any(|known| known != now))
    }

    async fn write(&mut self, slice: ResourceSlice) -> Result<(), RequestError> {
        let (api, name, parameters) = (self.api(), slice.name_any(), PostParams::default());
        let answer = match slice.resource_version() {
            Some(_) => Step::WriteSlice.run(api.replace(&name, &parameters, &slice)).await?,
            None => Step::WriteSlice.run(api.create(&parameters, &slice)).await?,
        };
        if [has_counters, planner::has_taints].iter().any(|has| has(&slice.spec) && !has(&answer.spec)) {
            // This replica of the API server dropped a field that the dry run's replica kept. The slice is unsafe
            // without that field, so delete it. The next pass probes again.
            self.delete(&slice, &DeleteParams::default()).await?;
        } else if answer.spec != slice.spec {
            tracing::warn!("the API server altered slice {name}; is a feature gate off?");
            if let Some(planner) = self.planners.get_mut(&slice.spec.pool.name) {
                planner.record_alteration(&slice.spec, &answer.spec);
            }
        }
        Ok(())
    }

    async fn delete(&self, slice: &ResourceSlice, parameters: &DeleteParams) -> Result<(), RequestError> {
        Step::DeleteSlice.run(self.api().delete(&slice.name_any(), parameters)).await.map(drop)
    }

    /// The Node is read in every pass that writes, because a recreated Node has a new UID.
    async fn owner(&self) -> Result<Option<OwnerReference>, RequestError> {
        let Some(name) = self.node() else { return Ok(None) };
        let node = Step::ReadNode.run(Api::<Node>::all(self.client.clone()).get_metadata(name)).await?;
        Ok(Some(OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: name.into(),
            uid: node.uid().unwrap_or_default(),
            controller: Some(true),
            block_owner_deletion: None,
        }))
    }
}

fn has_counters(spec: &ResourceSliceSpec) -> bool {
    spec.shared_counters.is_some()
        || spec.devices.iter().flatten().any(|device| device.consumes_counters.is_some())
}
