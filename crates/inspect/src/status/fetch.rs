//! Reads the cluster, one page at a time.

use std::error::Error;
use std::fmt::Debug;
use std::time::Duration;

use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::ListParams;
use kube::{Api, Client, Resource};
use model::domains::ComputeDomain;
use serde::de::DeserializeOwned;

use super::claims::Claims;
use super::cluster::{Cluster, Collector};
use super::domains::Domain;
use super::query::Query;

const PAGE_DEADLINE: Duration = Duration::from_secs(60);
const PAGE_SIZE: u32 = 500;
/// Slices come in smaller pages: each has up to 128 devices, and takes up to a megabyte until it is compacted.
const SLICE_PAGE_SIZE: u32 = 50;

/// A failure to read the ComputeDomains does not fail the rest.
pub async fn snapshot(query: &Query) -> Result<(Claims, Cluster, Result<Vec<Domain>, String>), String> {
    let client = kubelet_plugin::connect_in_context(query.kubeconfig.as_deref(), query.context.as_deref())
        .await
        .map_err(|cause| format!("no access to a cluster: {cause}; check --kubeconfig and --context"))?;
    let mut claims = Claims::default();
    let everything = ListParams::default().limit(PAGE_SIZE);
    list(&client, everything.clone(), |class| claims.add_class(class)).await?;
    list(&client, everything, |claim| claims.add(claim)).await?;

    let mut collector = Collector::new(&claims);
    let slices = ListParams::default().limit(SLICE_PAGE_SIZE);
    if let Some(node) = &query.node {
        // Pools that belong to no node, such as IMEX channels, may serve this one.
        for node in [node, ""] {
            let add = |slice: ResourceSlice| {
                if slice.spec.node_name.as_deref().unwrap_or_default() == node {
                    collector.add(slice);
                }
            };
            list(&client, slices.clone().fields(&format!("spec.nodeName={node}")), add).await?;
        }
    } else {
        list(&client, slices, |slice| collector.add(slice)).await?;
    }
    let cluster = collector.finish();
    Ok((claims, cluster, domains(&client, query).await))
}

async fn domains(client: &Client, query: &Query) -> Result<Vec<Domain>, String> {
    let api = match &query.namespace {
        Some(namespace) => Api::<ComputeDomain>::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    let listed = match tokio::time::timeout(PAGE_DEADLINE, api.list(&ListParams::default())).await {
        Ok(Ok(listed)) => Ok(listed.items),
        // The cluster has no such resource.
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => Ok(Vec::new()),
        Ok(Err(error)) => Err(kubelet_plugin::describe(&error)),
        Err(_) => Err("no answer in time".into()),
    };
    let listed = listed.map_err(|cause| format!("ComputeDomains are not shown: {cause}"))?;
    let is_shown = |domain: &Domain| query.node.as_ref().is_none_or(|node| domain.nodes.contains(node));
    Ok(listed.iter().map(Domain::of).filter(is_shown).collect())
}

async fn list<K>(client: &Client, mut request: ListParams, mut take: impl FnMut(K)) -> Result<(), String>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let api = Api::<K>::all(client.clone());
    loop {
        let page = match tokio::time::timeout(PAGE_DEADLINE, api.list(&request)).await {
            Ok(answer) => answer.map_err(|error| explain(&error)),
            Err(_) => Err(format!("the API server did not answer within {} s", PAGE_DEADLINE.as_secs())),
        };
        let page = page.map_err(|cause| format!("cannot list {}: {cause}", K::plural(&())))?;
        page.items.into_iter().for_each(&mut take);
        request.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if request.continue_token.is_none() {
            return Ok(());
        }
    }
}

fn explain(error: &kube::Error) -> String {
    let kube::Error::Api(status) = error else {
        let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
        return format!("{}; check --kubeconfig and --context", causes.last().unwrap_or(error));
    };
    let fix = match status.code {
        401 => "log in again",
        403 => {
            "this command needs to list deviceclasses, resourceclaims and resourceslices in the whole cluster"
        }
        404 => "this command needs resource.k8s.io/v1, from Kubernetes 1.34",
        _ => "try again",
    };
    format!("{} ({}); {fix}", status.message.trim_end(), status.code)
}
