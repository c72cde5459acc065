//! Reads the cluster, with an administrator's rights or with a tenant's.

use api::cluster::ComputeDomain;
use api::cluster::usage::{self, Usage};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceSlice};
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use output::Fatal;

use super::claims::Claims;
use super::cluster::{Cluster, Collector};
use super::domains::Domain;
use super::nodes::Nodes;
use super::query::Query;
use crate::access::{Refusal, ask, list};

/// Slices come in small pages: each has up to 128 devices, and takes up to a megabyte until it is compacted.
const SLICE_PAGE_SIZE: u32 = 50;
/// The controller has missed this many renewals if its list of allocated devices is too old to trust.
const MISSED_RENEWALS: i64 = 5;
const TENANT_FIX: &str = "an administrator can give tenants this view with the Helm value tenantStatus";

#[derive(Default)]
pub struct Snapshot {
    pub claims: Claims,
    pub cluster: Cluster,
    pub nodes: Nodes,
    pub domains: Vec<Domain>,
    /// The only namespace to show. A tenant always has one.
    pub namespace: Option<String>,
    /// What could not be read.
    pub warnings: Vec<String>,
}

pub async fn snapshot(client: &Client, query: &Query) -> Result<Snapshot, Fatal> {
    let mut snapshot = Snapshot { namespace: query.namespace.clone(), ..Default::default() };
    let (claims, everything, mut usage_namespace) = (&mut snapshot.claims, ListParams::default, None);
    let add_class = |class: DeviceClass| {
        usage_namespace =
            class.annotations().get(usage::NAMESPACE_ANNOTATION).cloned().or(usage_namespace.take());
        claims.add_class(class);
    };
    list(&Api::all(client.clone()), everything(), add_class).await.map_err(with_tenant_fix)?;
    match list(&Api::all(client.clone()), everything(), |claim| claims.add(claim)).await {
        Err(refusal) if refusal.is_forbidden() => {
            let own = snapshot.namespace.get_or_insert(client.default_namespace().into());
            let listed =
                list(&Api::namespaced(client.clone(), own), everything(), |claim| claims.add(claim)).await;
            listed.map_err(|refusal| {
                format!("{refusal} in the namespace {own}; name yours with --namespace")
            })?;
            claims.usage =
                Some(usage(client, &usage_namespace.ok_or_else(|| with_tenant_fix(refusal))?).await?);
        }
        listed => {
            listed?;
            let nodes = query
                .node
                .iter()
                .fold(everything(), |all, name| all.fields(&format!("metadata.name={name}")));
            let listed = list(&Api::all(client.clone()), nodes, |node: Node| snapshot.nodes.add(&node)).await;
            snapshot
                .warnings
                .extend(listed.err().map(|refusal| format!("withheld GPUs are not shown: {refusal}")));
        }
    }
    snapshot.cluster =
        cluster(client, &snapshot.claims, query.node.as_deref()).await.map_err(with_tenant_fix)?;

    let domains = match &snapshot.namespace {
        Some(namespace) => Api::namespaced(client.clone(), namespace),
        None => Api::all(client.clone()),
    };
    let listed =
        list(&domains, everything(), |domain: ComputeDomain| snapshot.domains.push(Domain::of(&domain)))
            .await;
    // The API server checks rights first, so a tenant is refused even where the cluster has no such resource.
    let has_domains = snapshot.claims.has_class(api::cluster::domain_names::CHANNEL_CLASS);
    let refusal =
        listed.err().filter(|refusal| !refusal.is_not_found() && (has_domains || !refusal.is_forbidden()));
    snapshot.warnings.extend(refusal.map(|refusal| format!("ComputeDomains are not shown: {refusal}")));
    snapshot.domains.retain(|domain| query.node.as_ref().is_none_or(|node| domain.nodes.contains(node)));
    Ok(snapshot)
}

fn with_tenant_fix(refusal: Refusal) -> Fatal {
    if refusal.is_forbidden() {
        format!("{refusal} in the whole cluster; {TENANT_FIX}").into()
    } else {
        refusal.into()
    }
}

async fn cluster(client: &Client, claims: &Claims, node: Option<&str>) -> Result<Cluster, Refusal> {
    let (mut collector, api) = (Collector::new(claims), Api::all(client.clone()));
    let slices = ListParams::default().limit(SLICE_PAGE_SIZE);
    if let Some(node) = node {
        // Pools that belong to no node, such as IMEX channels, may serve this one.
        for node in [node, ""] {
            let add = |slice: ResourceSlice| {
                if slice.spec.node_name.as_deref().unwrap_or_default() == node {
                    collector.add(slice);
                }
            };
            list(&api, slices.clone().fields(&format!("spec.nodeName={node}")), add).await?;
        }
    } else {
        list(&api, slices, |slice| collector.add(slice)).await?;
    }
    Ok(collector.finish())
}

/// Fails rather than show as free what may be held.
async fn usage(client: &Client, namespace: &str) -> Result<Usage, Fatal> {
    let maps = Api::<ConfigMap>::namespaced(client.clone(), namespace);
    let map =
        ask(format!("read the ConfigMap {namespace}/{}", usage::CONFIG_MAP), maps.get_opt(usage::CONFIG_MAP))
            .await;
    let bytes = map
        .map_err(|refusal| format!("{refusal}; {TENANT_FIX}"))?
        .and_then(|map| map.binary_data?.remove(usage::KEY));
    let max_age = MISSED_RENEWALS * usage::RENEWAL_SECONDS.cast_signed();
    let is_current = |usage: &Usage| Timestamp::now().as_second() - usage.renewed.0.as_second() <= max_age;
    let usage = bytes.and_then(|bytes| Usage::decode(&bytes.0).ok()).filter(is_current);
    Ok(usage.ok_or("cannot tell what is free: gpu-dra's controller has not reported for five minutes, or this machine's clock is wrong")?)
}
