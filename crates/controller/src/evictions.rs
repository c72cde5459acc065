//! Evicts the pods that a node's plugin has listed on its Node, after checking that each one runs on that node.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{PartialObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use kubelet_plugin::{ClaimRef, Events, PodRef, describe};
use model::eviction::{ANNOTATION, EvictionRequest, MAX_PODS, PodId, simultaneous};
use model::{DriverName, LogOnce};
use process::Fatal;
use process::cluster::mirror_by;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

/// The pause before each pass, so that the requests of nodes that fail together are seen together.
const GATHERING: Duration = Duration::from_secs(2);
/// The pause before an eviction that a disruption budget has refused is tried again.
const RETRY: Duration = Duration::from_secs(5);
const REQUEST_LIMIT: Duration = Duration::from_secs(10);
const PARALLEL_EVICTIONS: usize = 8;

/// If more than `max_nodes` nodes fail at once, it evicts nothing for those faults.
pub async fn run(client: Client, driver: DriverName, max_nodes: usize) -> Result<Infallible, Fatal> {
    let request_of = |node: PartialObjectMeta<Node>| {
        serde_json::from_str::<EvictionRequest>(node.annotations().get(ANNOTATION)?).ok()
    };
    let mut nodes = mirror_by(Api::all(client.clone()), "", |node| node.name_any(), request_of);
    let (mut breaker, mut reported) =
        (Breaker { max_nodes, ..Default::default() }, BTreeMap::<String, LogOnce>::new());
    loop {
        breaker.note(&nodes.borrow().clone().unwrap_or_default());
        nodes.wait_for(|requests| requests.as_ref().is_some_and(|requests| !requests.is_empty())).await?;
        sleep(GATHERING).await;
        let requests = nodes.borrow_and_update().clone().unwrap_or_default();
        reported.retain(|node, _| requests.contains_key(node));
        breaker.note(&requests);
        for (node, request) in &requests {
            let events = Events::start(&client, driver.0, node);
            let reports = if breaker.suspected.contains(node) {
                vec![format!(
                    "no pod is evicted: GPUs have failed on more than {max_nodes} nodes at once, so the detection may be wrong. Check the GPUs, and delete their pods yourself"
                )]
            } else {
                let evictions =
                    request.pods.iter().take(MAX_PODS).map(|pod| evict(&client, node, pod, &events));
                futures::stream::iter(evictions)
                    .buffered(PARALLEL_EVICTIONS)
                    .filter_map(std::future::ready)
                    .collect()
                    .await
            };
            reported
                .entry(node.clone())
                .or_default()
                .new_messages(reports)
                .for_each(|report| events.warn("GpuRepair", report));
        }
        let _ = timeout(RETRY, nodes.changed()).await;
    }
}

#[derive(Default)]
struct Breaker {
    max_nodes: usize,
    /// When each node's latest fault began, even if its request is gone.
    fault_times: BTreeMap<String, i64>,
    /// The nodes whose present request came together with too many others.
    suspected: BTreeSet<String>,
}

impl Breaker {
    fn note(&mut self, requests: &BTreeMap<String, EvictionRequest>) {
        self.suspected.retain(|node| requests.contains_key(node));
        self.fault_times.extend(requests.iter().map(|(node, request)| (node.clone(), request.since)));
        let is_one_of_many = |request: &EvictionRequest| {
            simultaneous(request.since, self.fault_times.values().copied()) > self.max_nodes
        };
        self.suspected.extend(
            requests.iter().filter(|(_, request)| is_one_of_many(request)).map(|(node, _)| node.clone()),
        );
    }
}

/// Returns why the pod is not evicted, if it still has to be.
async fn evict(
    client: &Client,
    node: &str,
    PodId { namespace, name, uid }: &PodId,
    events: &Events,
) -> Option<String> {
    let attempt = async {
        // The names come from the node, and become a request's path. A pod's name follows the same rules as a claim's.
        ClaimRef::new(namespace, name, uid).map_err(|_| "that is not a pod's name")?;
        let pods = Api::<Pod>::namespaced(client.clone(), namespace);
        let pod = pods.get_opt(name).await.map_err(|error| describe(&error))?;
        let Some(pod) =
            pod.filter(|pod| pod.uid().as_ref() == Some(uid) && pod.metadata.deletion_timestamp.is_none())
        else {
            return Ok(());
        };
        if pod.spec.and_then(|spec| spec.node_name).as_deref() != Some(node) {
            return Err("it does not run on this node".to_owned());
        }
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"namespace": namespace, "name": name},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        pods.create_subresource::<_, Value>("eviction", name, &PostParams::default(), &eviction)
            .await
            .map_err(|error| describe(&error))?;
        let own = PodRef { name: name.clone(), uid: uid.clone() };
        events.warn_pod(
            namespace,
            &own,
            "GpuEvicted",
            &format!("the pod is evicted, because its GPU on {node} is unhealthy"),
        );
        Ok(())
    };
    let cause = timeout(REQUEST_LIMIT, attempt).await.unwrap_or(Err("no answer in time".into())).err()?;
    Some(format!("cannot evict pod {namespace:.63}/{name:.253}: {cause}"))
}
