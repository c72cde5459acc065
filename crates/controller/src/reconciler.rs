//! Keeps the slices of IMEX channels equal to what the nodes' labels and the allocated claims require.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceSlice};
use kube::api::PartialObjectMeta;
use kube::{Api, Client, ResourceExt};
use kubelet_plugin::{Pools, Progress, PublishError, SliceWriter};
use model::{DriverName, LogOnce, imex};
use process::Fatal;
use process::cluster::mirror;

use super::pools::{self, Member, Plan, RANGE_SIZE};
use super::slices;
use crate::domains::Reserved;

const PASS_LIMIT: Duration = Duration::from_secs(120);
/// The pause after each pass. It batches the label changes of a booting rack, and limits the rate of writes.
const PAUSE: Duration = Duration::from_secs(1);

struct Reconciler {
    driver: DriverName,
    writer: SliceWriter,
    /// How long an unused pool stays published.
    linger: Duration,
    /// The ranges that are kept for ComputeDomains.
    reserved: BTreeSet<u32>,
    /// Each pool's range after the last pass, so that a deleted slice comes back with the same range.
    ranges: Vec<(String, u32)>,
    /// Since when each pool has had neither a node nor a claim. Such a pool stays published for `linger`, because the
    /// scheduler may have made an allocation that the watch has not shown yet.
    unused_since: BTreeMap<String, Instant>,
    reported: LogOnce,
}

/// Runs until it is dropped, which also ends its watches.
pub async fn run(
    client: Client,
    driver: DriverName,
    linger: Duration,
    mut reserved: Reserved,
) -> Result<Infallible, Fatal> {
    let mut nodes =
        mirror(Api::<PartialObjectMeta<Node>>::all(client.clone()), "", |node| Member::of(node.labels()));
    let mut claims = mirror(Api::all(client.clone()), "", move |claim| ranges_of_claim(driver, claim));
    let mut reconciler = Reconciler::new(&client, driver, linger);
    let own_slices = reconciler.writer.field_selector();
    let mut stored = mirror(Api::<ResourceSlice>::all(client), &own_slices, |slice| slice.resource_version());
    loop {
        stored.mark_unchanged();
        reconciler.reserved = reserved.ranges().await?;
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

/// The pool and the range of each IMEX channel that is allocated to a claim.
fn ranges_of_claim(driver: DriverName, claim: ResourceClaim) -> Option<Vec<(String, u32)>> {
    let allocation = claim.status?.allocation?.devices?;
    let ranges: Vec<_> = driver
        .results_in(&allocation)
        .filter_map(|result| Some((result.pool.clone(), imex::channel_of(&result.device)? / RANGE_SIZE)))
        .collect();
    Some(ranges).filter(|ranges| !ranges.is_empty())
}

impl Reconciler {
    fn new(client: &Client, driver: DriverName, linger: Duration) -> Self {
        Self {
            driver,
            writer: SliceWriter::for_cluster(client, driver.0),
            linger,
            reserved: BTreeSet::new(),
            ranges: Vec::new(),
            unused_since: BTreeMap::new(),
            reported: LogOnce::default(),
        }
    }

    async fn pass(
        &mut self,
        members: &BTreeMap<String, Member>,
        claimed: Vec<(String, u32)>,
    ) -> Result<(), PublishError> {
        // The plan and the writes use this one list, so a write fails if another leader has changed its slice since.
        let mut stored = self.writer.list().await?;
        stored.retain(|slice| slices::range_of(slice).is_some());
        let held =
            [claimed.clone(), stored.iter().filter_map(slices::range_of).collect(), self.ranges.clone()]
                .concat();
        let mut plan = pools::plan(members.values(), &held, &self.reserved);
        self.drop_unused(&mut plan, &claimed);
        self.ranges = plan.pools.iter().map(|(name, pool)| (name.clone(), pool.range)).collect();
        self.reported
            .new_messages(std::mem::take(&mut plan.problems))
            .for_each(|problem| tracing::warn!("{problem}"));

        // The writer sees neither the pool nor the slice of a clique without nodes, and so leaves that slice as it is.
        stored.retain(|slice| plan.pools.get(&slice.spec.pool.name).is_none_or(|pool| pool.spec.is_some()));
        let wanted: Pools = plan
            .pools
            .iter()
            .filter_map(|(name, pool)| {
                Some((name.clone(), slices::pool(self.driver, name, pool.range, pool.spec.as_ref()?)))
            })
            .collect();
        let log = |progress: Progress<'_>| match progress {
            Progress::Deleted { pool } => tracing::info!(pool, "removed"),
            Progress::Published { pool, .. } => {
                let channels =
                    plan.pools[pool].spec.as_ref().map(|spec| tracing::field::debug(&spec.channels));
                tracing::info!(pool, channels, "published");
            }
        };
        self.writer.apply(stored, &wanted, log).await
    }

    /// Removes from the plan the pools that have had neither a node nor a claim for the linger time.
    fn drop_unused(&mut self, plan: &mut Plan, claimed: &[(String, u32)]) {
        let is_unused =
            |name: &String| plan.pools[name].spec.is_none() && claimed.iter().all(|(pool, _)| pool != name);
        let since =
            |name: &String| (name.clone(), self.unused_since.get(name).copied().unwrap_or_else(Instant::now));
        self.unused_since = plan.pools.keys().filter(|name| is_unused(name)).map(since).collect();
        self.unused_since
            .retain(|name, since| since.elapsed() < self.linger || plan.pools.remove(name).is_none());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use testkit::ApiServer;

    use super::*;

    /// Runs passes of one controller, each with one node of three channels in each of the given cliques.
    fn controller(api: &ApiServer) -> impl FnMut(&[&str], Duration) + use<> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let kubeconfig = tempfile::NamedTempFile::new().unwrap();
        testkit::write(kubeconfig.path(), api.kubeconfig().to_string());
        let client = runtime.block_on(kubelet_plugin::connect(Some(kubeconfig.path()))).unwrap();
        let mut reconciler = Reconciler::new(&client, DriverName::GPU, Duration::ZERO);
        move |cliques, linger| {
            let member = |clique: &&str| {
                let labels = [(imex::CLIQUE_LABEL, *clique), (imex::CHANNELS_LABEL, "3")];
                let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned()));
                (clique.to_string(), Member::of(&labels.into()).unwrap())
            };
            reconciler.linger = linger;
            runtime.block_on(reconciler.pass(&cliques.iter().map(member).collect(), Vec::new())).unwrap();
        }
    }

    /// The slice of clique `a.1`, as every release has written it.
    fn slice(generation: i64, channels: &[u32]) -> Value {
        let device = |channel| {
            json!({"name": format!("imex-channel-{channel}"),
                   "attributes": {"type": {"string": "imex-channel"}, "channel": {"int": channel}}})
        };
        let clique = json!({"key": "nvidia.com/gpu.clique", "operator": "In", "values": ["a.1"]});
        json!({"metadata": {"name": "a-imex-0.gpu.nvidia.com"}, "spec": {
            "driver": "gpu.nvidia.com",
            "pool": {"name": "a.1", "generation": generation, "resourceSliceCount": 1},
            "nodeSelector": {"nodeSelectorTerms": [{"matchExpressions": [clique]}]},
            "devices": Vec::from_iter(channels.iter().map(device)),
        }})
    }

    const LINGER: Duration = Duration::from_secs(3600);

    #[test]
    fn a_current_slice_is_taken_over_without_a_write() {
        let api = ApiServer::start();
        api.put_slice(slice(4, &[1, 2]));
        controller(&api)(&["a.1"], LINGER);
        assert_eq!(api.requests(), ["GET /apis/resource.k8s.io/v1/resourceslices"]);
    }

    #[test]
    fn a_change_is_one_write_at_the_next_generation() {
        for (stored, generation) in [(None, 1), (Some(slice(4, &[1])), 5)] {
            let api = ApiServer::start();
            stored.into_iter().for_each(|slice| api.put_slice(slice));
            let mut pass = controller(&api);
            (0..2).for_each(|_| pass(&["a.1"], LINGER));
            let (written, expected) = (api.slices().remove(0), slice(generation, &[1, 2]));
            assert_eq!((&written["spec"], api.writes()), (&expected["spec"], 1));
            assert_eq!(written["metadata"]["name"], expected["metadata"]["name"]);
        }
    }

    #[test]
    fn a_pool_without_nodes_is_left_as_it_is_until_it_expires_and_frees_its_range() {
        let api = ApiServer::start();
        api.put_slice(slice(4, &[1]));
        let (before, mut pass) = (api.slices(), controller(&api));
        pass(&["a.2"], LINGER);
        assert_eq!((api.slices(), api.writes()), (before, 0));

        pass(&["a.2"], Duration::ZERO);
        assert!(api.slices().is_empty());
        pass(&["a.2"], Duration::ZERO);
        let successor = api.slices().remove(0);
        assert_eq!(successor["metadata"]["name"], "a-imex-0.gpu.nvidia.com");
        assert_eq!(
            successor["spec"]["pool"],
            json!({"name": "a.2", "generation": 1, "resourceSliceCount": 1})
        );
    }
}
