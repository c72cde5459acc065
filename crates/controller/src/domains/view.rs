//! The watched objects, reduced to what the decisions need.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use api::ChannelConfig;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceClaimTemplate};
use kube::api::{ObjectMeta, PartialObjectMeta};
use kube::{Api, Client, ResourceExt};
use model::domains::names::{
    CHANNEL_CLASS, DAEMON_CONTAINER, DOMAIN_KEY, PLUGIN_CONTAINER, SERVING, STATE_LABEL,
};
use model::domains::{ComputeDomain, NodeReport};
use model::{DriverName, imex};
use process::Fatal;
use process::cluster::{Mirror, mirror, mirror_by};
use tokio::sync::watch;

use super::go_driver;
use super::settings::Settings;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    pub report: Option<NodeReport>,
    /// The domain for which the Go driver has labelled the node.
    pub go_domain: Option<String>,
    /// Since when the Node has not been Ready, in seconds since 1970.
    pub lost_since: Option<i64>,
    /// Whether the Node is Ready and its plugin runs, so that its report is current.
    pub is_reporting: bool,
    /// `is_reporting` has not changed after this time.
    pub since: i64,
    pub daemon: Option<PodView>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodView {
    pub is_ready: bool,
    pub address: Option<IpAddr>,
}

#[derive(Clone, PartialEq)]
struct OwnPod {
    node: String,
    is_daemon: bool,
    view: PodView,
}

/// What an allocated claim holds.
#[derive(Clone, Default, PartialEq)]
struct ClaimView {
    namespace: String,
    /// The UID of each domain that the claim names, with the node.
    domains: Vec<(String, String)>,
    /// The IMEX pools that it has a channel of.
    pools: Vec<String>,
}

#[derive(Default)]
pub struct View {
    /// In seconds since 1970.
    pub now: i64,
    pub nodes: BTreeMap<String, NodeView>,
    /// By UID.
    pub domains: BTreeMap<String, ComputeDomain>,
    /// The nodes that have an allocated claim for a domain, by the claim's namespace and the domain's UID.
    pub users: BTreeMap<(String, String), BTreeSet<String>>,
    /// The IMEX pools that have an allocated claim.
    pub used_pools: BTreeSet<String>,
    /// The controller's own, by name.
    pub config_maps: BTreeMap<String, ConfigMap>,
    /// Those that have a domain's label.
    pub templates: Vec<ObjectMeta>,
    pub go_daemon_sets: Vec<ObjectMeta>,
    pub has_class: bool,
}

impl View {
    /// The domains that are not being deleted, by UID.
    pub fn live_domains(&self) -> impl Iterator<Item = (&String, &ComputeDomain)> {
        self.domains.iter().filter(|(_, domain)| domain.metadata.deletion_timestamp.is_none())
    }

    pub fn nodes_of(&self, namespace: &str, domain: &str) -> impl Iterator<Item = &String> + use<'_> {
        self.users.get(&(namespace.into(), domain.into())).into_iter().flatten()
    }
}

pub struct Watches {
    nodes: Mirror<NodeView>,
    pods: Mirror<OwnPod>,
    claims: Mirror<ClaimView>,
    config_maps: Mirror<ConfigMap>,
    domains: Mirror<ComputeDomain>,
    templates: Mirror<ObjectMeta>,
    go_daemon_sets: Mirror<ObjectMeta>,
    classes: Mirror<()>,
    /// Each node's `is_reporting` and `since` in the last view.
    reporting: BTreeMap<String, (bool, i64)>,
}

impl Watches {
    pub fn start(client: &Client, settings: &Settings) -> Self {
        let (namespace, has_domains) = (&settings.namespace, settings.channels.is_some());
        let is_own = |map: &ConfigMap| map.labels().contains_key(STATE_LABEL) || map.name_any() == SERVING;
        let class = format!("metadata.name={CHANNEL_CLASS}");
        let of_template = |template: PartialObjectMeta<ResourceClaimTemplate>| {
            Some(slim(template.metadata))
                .filter(|own| own.labels.iter().any(|labels| labels.contains_key(DOMAIN_KEY)))
        };
        let of_domain = |mut domain: ComputeDomain| {
            domain.metadata.managed_fields = None;
            Some(domain)
        };
        Self {
            nodes: mirror_by(Api::all(client.clone()), "", ResourceExt::name_any, |node| {
                Some(node_view(&node))
            }),
            reporting: BTreeMap::new(),
            pods: mirror(Api::namespaced(client.clone(), namespace), "", own_pod),
            claims: mirror(Api::all(client.clone()), "", claim_view),
            config_maps: mirror_by(
                Api::namespaced(client.clone(), namespace),
                "",
                ResourceExt::name_any,
                move |map| Some(map).filter(is_own),
            ),
            domains: only_if(has_domains, || mirror(Api::all(client.clone()), "", of_domain)),
            templates: only_if(has_domains, || mirror(Api::all(client.clone()), "", of_template)),
            go_daemon_sets: only_if(has_domains, || go_driver::daemon_sets(client)),
            classes: only_if(has_domains, || {
                mirror(Api::<DeviceClass>::all(client.clone()), &class, |_| Some(()))
            }),
        }
    }

    /// `None` while any watch may be stale.
    pub fn view(&mut self, now: i64) -> Option<View> {
        let (nodes, pods, claims, config_maps) = (
            latest(&mut self.nodes),
            latest(&mut self.pods),
            latest(&mut self.claims),
            latest(&mut self.config_maps),
        );
        let (domains, templates, go_daemon_sets, classes) = (
            latest(&mut self.domains),
            latest(&mut self.templates),
            latest(&mut self.go_daemon_sets),
            latest(&mut self.classes),
        );
        let mut view = View {
            now,
            nodes: nodes?,
            domains: domains?,
            config_maps: config_maps?,
            templates: templates?.into_values().collect(),
            go_daemon_sets: go_daemon_sets?.into_values().collect(),
            has_class: !classes?.is_empty(),
            ..Default::default()
        };
        for OwnPod { node, is_daemon, view: pod } in pods?.into_values() {
            let Some(node) = view.nodes.get_mut(&node) else { continue };
            if is_daemon {
                node.daemon = node.daemon.take().into_iter().chain([pod]).max_by_key(|pod| pod.is_ready);
            } else {
                node.is_reporting |= pod.is_ready && node.lost_since.is_none();
            }
        }
        for (name, node) in &mut view.nodes {
            let known =
                self.reporting.get(name).filter(|(is_reporting, _)| *is_reporting == node.is_reporting);
            node.since = known.map_or(node.lost_since.unwrap_or(now), |(_, since)| *since);
        }
        self.reporting =
            view.nodes.iter().map(|(name, node)| (name.clone(), (node.is_reporting, node.since))).collect();
        for claim in claims?.into_values() {
            view.used_pools.extend(claim.pools);
            for (domain, node) in claim.domains {
                view.users.entry((claim.namespace.clone(), domain)).or_default().insert(node);
            }
        }
        Some(view)
    }

    pub async fn changed(&mut self) -> Result<(), Fatal> {
        tokio::select! {
            changed = self.nodes.changed() => changed?,
            changed = self.pods.changed() => changed?,
            changed = self.claims.changed() => changed?,
            changed = self.config_maps.changed() => changed?,
            Ok(()) = self.domains.changed() => {}
            Ok(()) = self.templates.changed() => {}
            Ok(()) = self.go_daemon_sets.changed() => {}
            Ok(()) = self.classes.changed() => {}
        }
        Ok(())
    }
}

fn only_if<T>(is_needed: bool, start: impl FnOnce() -> Mirror<T>) -> Mirror<T> {
    if is_needed { start() } else { watch::channel(Some(BTreeMap::new())).1 }
}

fn latest<T: Clone>(mirror: &mut Mirror<T>) -> Option<BTreeMap<String, T>> {
    mirror.borrow_and_update().clone()
}

fn slim(metadata: ObjectMeta) -> ObjectMeta {
    ObjectMeta { managed_fields: None, annotations: None, ..metadata }
}

fn node_view(node: &Node) -> NodeView {
    let mut conditions = node.status.iter().flat_map(|status| &status.conditions).flatten();
    let lost = conditions.find(|condition| condition.type_ == "Ready" && condition.status != "True");
    NodeView {
        report: NodeReport::of(node.annotations()),
        go_domain: node.labels().get(DOMAIN_KEY).cloned(),
        lost_since: lost
            .map(|lost| lost.last_transition_time.as_ref().map_or(i64::MAX, |time| time.0.as_second())),
        ..Default::default()
    }
}

/// Only the one container counts, so that trouble with the GPU plugin does not affect the domains.
fn own_pod(pod: Pod) -> Option<OwnPod> {
    let status =
        pod.status.filter(|status| !matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")))?;
    let mut containers = status.container_statuses.into_iter().flatten();
    let own = containers.find(|own| [DAEMON_CONTAINER, PLUGIN_CONTAINER].contains(&own.name.as_str()))?;
    let view =
        PodView { is_ready: own.ready, address: status.pod_ip.and_then(|address| address.parse().ok()) };
    Some(OwnPod { is_daemon: own.name == DAEMON_CONTAINER, node: pod.spec?.node_name?, view })
}

fn claim_view(claim: ResourceClaim) -> Option<ClaimView> {
    let (driver, devices) = (DriverName::COMPUTE_DOMAIN, claim.status?.allocation?.devices?);
    let domains = driver.results_in(&devices).filter_map(|result| {
        let config =
            ChannelConfig::for_request(driver.0, devices.config.as_deref()?, &result.request).ok()??;
        Some((config.domain, result.pool.clone()))
    });
    let channels =
        DriverName::GPU.results_in(&devices).filter(|result| imex::channel_of(&result.device).is_some());
    let pools = channels.map(|result| result.pool.clone()).collect();
    Some(ClaimView { namespace: claim.metadata.namespace?, domains: domains.collect(), pools })
        .filter(|view| !view.domains.is_empty() || !view.pools.is_empty())
}
