//! Keeps the slices of IMEX channels equal to what the nodes and the claims call for.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceSlice};
use kube::api::{DeleteParams, ListParams, PartialObjectMeta, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use model::{LogOnce, imex};
use process::Fatal;
use process::cluster::mirror;

use super::pools::{self, Member, Plan, RANGE_SIZE};
use super::slices;

const DRIVER_NAME: &str = model::DriverName::GPU.0;
const PASS_LIMIT: Duration = Duration::from_secs(120);
/// Gathers the changes of a rack that boots, and bounds the retries.
const PAUSE: Duration = Duration::from_secs(1);

struct Reconciler {
    slices: Api<ResourceSlice>,
    linger: Duration,
    /// The last pass's ranges, in case someone deletes a slice.
    ranges: Vec<(String, u32)>,
    /// Since when each pool has had neither a node nor a claim. An allocation may still be on its way.
    unused_since: BTreeMap<String, Instant>,
    reported: LogOnce,
}

/// The plugins' slices have a node's name, and these have none.
fn selector() -> String {
    format!("spec.driver={DRIVER_NAME},spec.nodeName=")
}

/// Runs until it is dropped, which also ends its watches.
pub async fn run(client: Client, _driver: model::DriverName, linger: Duration) -> Result<Infallible, Fatal> {
    let mut nodes =
        mirror(Api::<PartialObjectMeta<Node>>::all(client.clone()), "", |node| Member::of(node.labels()));
    let mut claims = mirror(Api::all(client.clone()), "", ranges_of_claim);
    let slices = Api::<ResourceSlice>::all(client);
    let mut stored = mirror(slices.clone(), &selector(), |slice| slice.resource_version());
    let mut reconciler = Reconciler {
        slices,
        linger,
        ranges: Vec::new(),
        unused_since: BTreeMap::new(),
        reported: LogOnce::default(),
    };
    loop {
        stored.mark_unchanged();
        let (members, claimed) = (nodes.borrow_and_update().clone(), claims.borrow_and_update().clone());
        if let Some((members, claimed)) = members.zip(claimed) {
            let pass = tokio::time::timeout(
                PASS_LIMIT,
                reconciler.pass(&members, claimed.into_values().flatten().collect()),
            );
            if let Err(error) = pass.await.map_err(Fatal::from).and_then(|outcome| Ok(outcome?)) {
                tracing::warn!("cannot publish the IMEX channels: {error}");
                tokio::time::sleep(5 * PAUSE).await;
                continue;
            }
        }
        tokio::time::sleep(PAUSE).await;
        let expiry = reconciler.unused_since.values().min().map(|since| *since + linger);
        tokio::select! {
            changed = nodes.changed() => changed?,
            changed = claims.changed() => changed?,
            changed = stored.changed() => changed?,
            () = tokio::time::sleep_until(expiry.unwrap_or_else(Instant::now).into()), if expiry.is_some() => {}
        }
    }
}

/// The pools from which a claim has channels, with the range that each channel shows.
fn ranges_of_claim(claim: ResourceClaim) -> Option<Vec<(String, u32)>> {
    let results =
        claim.status?.allocation?.devices?.results?.into_iter().filter(|result| result.driver == DRIVER_NAME);
    let ranges: Vec<_> = results
        .filter_map(|result| Some((result.pool, imex::channel_of(&result.device)? / RANGE_SIZE)))
        .collect();
    Some(ranges).filter(|ranges| !ranges.is_empty())
}

impl Reconciler {
    async fn pass(
        &mut self,
        members: &BTreeMap<String, Member>,
        claimed: Vec<(String, u32)>,
    ) -> kube::Result<()> {
        // Listed afresh, since a cache could be behind our own writes.
        let mut stored = self.slices.list(&ListParams::default().fields(&selector())).await?.items;
        stored.retain(|slice| slices::range_of(slice).is_some());
        let held =
            [claimed.clone(), stored.iter().filter_map(slices::range_of).collect(), self.ranges.clone()]
                .concat();
        let mut plan = pools::plan(members.values(), &held);
        self.drop_unused(&mut plan, &claimed);
        self.ranges = plan.pools.iter().map(|(name, pool)| (name.clone(), pool.range)).collect();
        self.reported
            .new_among(std::mem::take(&mut plan.problems))
            .for_each(|problem| tracing::warn!("{problem}"));

        let mut current = BTreeMap::new();
        for slice in stored {
            let pool = &slice.spec.pool.name;
            match plan.pools.get(pool) {
                Some(planned)
                    if planned.offer.is_none() || slices::name(pool, planned.range) == slice.name_any() =>
                {
                    current.insert(pool.clone(), slice);
                }
                _ => self.delete(slice).await?,
            }
        }
        for (name, pool) in &plan.pools {
            let Some(offer) = &pool.offer else { continue };
            let mut slice = current.remove(name).unwrap_or_default();
            if slice.spec == slices::spec(name, offer, slice.spec.pool.generation) {
                continue;
            }
            slice.spec = slices::spec(name, offer, slice.spec.pool.generation.saturating_add(1));
            slice.metadata.name = Some(slices::name(name, pool.range));
            match slice.resource_version() {
                Some(_) => self.slices.replace(&slice.name_any(), &PostParams::default(), &slice).await?,
                None => self.slices.create(&PostParams::default(), &slice).await?,
            };
            tracing::info!(pool = name, channels = ?offer.channels, "published");
        }
        Ok(())
    }

    fn drop_unused(&mut self, plan: &mut Plan, claimed: &[(String, u32)]) {
        let is_unused =
            |name: &String| plan.pools[name].offer.is_none() && claimed.iter().all(|(pool, _)| pool != name);
        let since =
            |name: &String| (name.clone(), self.unused_since.get(name).copied().unwrap_or_else(Instant::now));
        self.unused_since = plan.pools.keys().filter(|name| is_unused(name)).map(since).collect();
        self.unused_since
            .retain(|name, since| since.elapsed() < self.linger || plan.pools.remove(name).is_none());
    }

    async fn delete(&self, slice: ResourceSlice) -> kube::Result<()> {
        let unchanged = Preconditions { uid: slice.uid(), resource_version: slice.resource_version() };
        self.slices.delete(&slice.name_any(), &DeleteParams::default().preconditions(unchanged)).await?;
        tracing::info!(pool = slice.spec.pool.name, "removed");
        Ok(())
    }
}
