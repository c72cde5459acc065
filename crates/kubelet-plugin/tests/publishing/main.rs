//! Several pools, and several drivers, against an in-memory API server.

#![allow(clippy::unwrap_used)]

mod api_server;

use std::time::Duration;

use k8s_openapi::api::core::v1::NodeSelector;
use k8s_openapi::api::resource::v1::Device;
use kubelet_plugin::{Pool, Pools, PublishError, Publisher, RequestError, SliceWriter, Step};
use serde_json::json;
use tokio::sync::watch;

use self::api_server::ApiServer;

fn pool(devices: &[&str]) -> Pool {
    Pool::new(devices.iter().map(|&name| Device { name: name.into(), ..Default::default() }).collect())
}

fn pools<const N: usize>(pools: [(&str, Pool); N]) -> Pools {
    pools.map(|(name, pool)| (name.to_owned(), pool)).into()
}

fn rack(name: &str) -> NodeSelector {
    let term = json!({"matchExpressions": [{"key": "rack", "operator": "In", "values": [name]}]});
    serde_json::from_value(json!({"nodeSelectorTerms": [term]})).unwrap()
}

/// Runs a publisher, and returns a function that gives it a value and waits until that is published.
fn start<P: Clone + PartialEq + Send + Sync + 'static>(publisher: Publisher<P>) -> impl AsyncFn(P) {
    let (wanted, published) = (watch::Sender::new(None), publisher.published());
    tokio::spawn(publisher.run(wanted.subscribe()));
    async move |value| {
        let mut published = published.clone();
        published.mark_unchanged();
        wanted.send_replace(Some(value.clone()));
        tokio::time::timeout(Duration::from_secs(60), published.changed()).await.unwrap().unwrap();
        assert!(*published.borrow() == Some(value));
    }
}

#[tokio::test(start_paused = true)]
async fn a_nodes_pools_change_independently() {
    let api = ApiServer::default();
    let publish = start(Publisher::for_node(&api.client(), "d.example", "n"));
    publish(pools([("n-a", pool(&["x"])), ("n-b", pool(&["x"]))])).await;
    assert_eq!(api.summary(), ["00000-d.example-n-a n-a@1", "00000-d.example-n-b n-b@1"]);
    for slice in api.slices() {
        assert_eq!(slice.spec.node_name.as_deref(), Some("n"));
        assert_eq!(slice.metadata.owner_references.unwrap()[0].uid, "node-uid");
    }

    let untouched = api.slices().remove(0);
    let large = Pool::new((0..129).map(|n| Device { name: format!("d{n}"), ..Default::default() }).collect());
    publish(pools([("n-a", pool(&["x"])), ("n-b", large)])).await;
    assert_eq!(api.summary()[1..], ["00000-d.example-n-b n-b@2", "00001-d.example-n-b n-b@2"]);

    publish(pools([("n-a", pool(&["x"]))])).await;
    assert_eq!((api.slices(), api.writes()), (vec![untouched], 6));
}

#[tokio::test(start_paused = true)]
async fn a_cluster_wide_pool_has_its_selector_and_no_owner() {
    let api = ApiServer::default();
    let publish = start(Publisher::for_cluster(&api.client(), "d.example"));
    let in_rack =
        |name| pools([("all", pool(&["x"])), ("rack", pool(&["x"]).with_node_selector(rack(name)))]);
    publish(in_rack("1")).await;
    publish(in_rack("2")).await;
    assert_eq!(api.summary(), ["00000-d.example-all all@1", "00000-d.example-rack rack@2"]);
    let placement = api.slices().into_iter().map(|slice| {
        assert_eq!((slice.spec.node_name, slice.metadata.owner_references), (None, None));
        (slice.spec.all_nodes, slice.spec.node_selector)
    });
    assert_eq!(Vec::from_iter(placement), [(Some(true), None), (None, Some(rack("2")))]);
}

#[tokio::test(start_paused = true)]
async fn publishers_of_two_drivers_and_of_the_cluster_leave_each_others_slices_alone() {
    let api = ApiServer::default();
    let [first, second] =
        ["a.example", "b.example"].map(|name| start(Publisher::new(&api.client(), name, "n")));
    let cluster = start(Publisher::for_cluster(&api.client(), "a.example"));
    for _ in 0..2 {
        let racks = pools([("rack", pool(&["z"]).with_node_selector(rack("1")))]);
        tokio::join!(first(pool(&["x"])), second(pool(&["y"])), cluster(racks));
        assert_eq!(
            api.summary(),
            ["00000-a.example-n n@1", "00000-a.example-rack rack@1", "00000-b.example-n n@1"]
        );
        assert_eq!(api.writes(), 3);
    }
}

#[tokio::test]
async fn an_invalid_pool_keeps_its_slices_and_does_not_hold_up_the_others() {
    for invalid in [pool(&["Not a label"]), pool(&["x"]).with_node_selector(rack("1"))] {
        let api = ApiServer::default();
        let mut writer = SliceWriter::for_node(&api.client(), "d.example", "n");
        writer.apply(Vec::new(), &pools([("a", pool(&["x"]))]), |_| {}).await.unwrap();
        let before = api.slices().remove(0);

        let wanted = pools([("a", invalid), ("b", pool(&["x"]))]);
        let error = writer.apply(api.slices(), &wanted, |_| {}).await.unwrap_err();
        assert!(
            matches!(&error, PublishError::InvalidPool { pool, .. } if pool == "a") && !error.is_retryable()
        );
        assert_eq!((&api.slices()[0], api.slices().len()), (&before, 2));
    }
}

#[tokio::test]
async fn of_two_writers_that_give_one_slice_name_to_different_pools_the_later_fails() {
    let api = ApiServer::default();
    let [mut first, mut second] = [(); 2].map(|()| SliceWriter::for_cluster(&api.client(), "d.example"));
    let named = |name| pools([(name, pool(&["x"]).with_slice_name("range-0"))]);
    let (seen_by_first, seen_by_second) = (first.list().await.unwrap(), second.list().await.unwrap());
    first.apply(seen_by_first, &named("a"), |_| {}).await.unwrap();
    let error = second.apply(seen_by_second, &named("b"), |_| {}).await.unwrap_err();
    assert!(matches!(error, PublishError::Request(RequestError::Failed { step: Step::WriteSlice, .. })));
    assert!(error.is_retryable());
    assert_eq!(api.summary(), ["range-0 a@1"]);

    // A writer that has seen the slice can give its name to another pool.
    second.apply(second.list().await.unwrap(), &named("b"), |_| {}).await.unwrap();
    assert_eq!(api.summary(), ["range-0 b@1"]);
}
