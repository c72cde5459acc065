//! Finds the GPU nodes and their plugin pods, and asks each pod for its findings.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use api::cluster::{GPU_CONTAINER, withheld};
use futures::StreamExt;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{self, Pod};
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{AttachParams, ListParams};
use kube::{Api, Client, ResourceExt};
use output::finding::{Entry, Report, failed, unchecked};
use tokio::io::AsyncReadExt;

use crate::access::{Refusal, ask, gather, list};
use crate::gpu_driver::DRIVER_NAME;
use crate::workloads::{containers_of, is_labelled_for_gpus, is_plugin, offered_resources};

const NODES_AT_ONCE: usize = 32;
/// Longer than a node's doctor takes for a GPU that hangs.
const NODE_LIMIT: Duration = Duration::from_secs(180);
const MAX_REPORT_BYTES: u64 = 1 << 20;

pub struct Node {
    name: String,
    /// Whether a label or the plugin's annotation says that the node has GPUs.
    is_marked: bool,
    /// What a device plugin offers here.
    pub resources: Vec<String>,
}

impl Node {
    pub fn of(node: &v1::Node) -> Self {
        let is_marked = is_labelled_for_gpus(node) || node.annotations().contains_key(withheld::ANNOTATION);
        Self { name: node.name_any(), is_marked, resources: offered_resources(node).cloned().collect() }
    }
}

#[derive(Default)]
pub struct Plugins {
    is_installed: bool,
    /// False if the chart serves only ComputeDomains.
    pub serves_gpus: bool,
    /// By node.
    pods: BTreeMap<String, PluginPod>,
    /// The nodes that have a ResourceSlice with devices.
    publishers: BTreeSet<String>,
    /// The nodes that have a ResourceSlice with shared counters.
    pub nodes_with_counters: BTreeSet<String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PluginPod {
    /// Why a container does not run. Of a rollout's two pods, one without an obstacle sorts first.
    obstacle: Option<String>,
    namespace: String,
    name: String,
}

/// Other drivers' slices are listed only with `of_all_drivers`, and count only for their shared counters.
pub async fn plugins(client: &Client, of_all_drivers: bool) -> Result<Plugins, Refusal> {
    let mut plugins = Plugins::default();
    for set in
        gather(client, "", |set: DaemonSet| Some(set).filter(|set| containers_of(set).any(is_plugin))).await?
    {
        plugins.is_installed = true;
        plugins.serves_gpus |= containers_of(&set).any(|container| container.name == GPU_CONTAINER);
        let labels = set.spec.iter().flat_map(|spec| spec.selector.match_labels.iter().flatten());
        let labels = Vec::from_iter(labels.map(|(key, value)| format!("{key}={value}"))).join(",");
        let add = |pod: Pod| {
            let Some(node) = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()) else { return };
            let found = PluginPod {
                obstacle: obstacle(&pod),
                namespace: pod.namespace().unwrap_or_default(),
                name: pod.name_any(),
            };
            if plugins.pods.get(&node).is_none_or(|other| found < *other) {
                plugins.pods.insert(node, found);
            }
        };
        let pods = Api::namespaced(client.clone(), &set.namespace().unwrap_or_default());
        list(&pods, ListParams::default().labels(&labels), add).await?;
    }
    let field_selector = (!of_all_drivers).then(|| format!("spec.driver={DRIVER_NAME}"));
    let slices = ListParams { field_selector, ..Default::default() }.limit(50);
    let add = |ResourceSlice { spec, .. }| {
        let Some(node) = spec.node_name else { return };
        if spec.shared_counters.is_some_and(|sets| !sets.is_empty()) {
            plugins.nodes_with_counters.insert(node.clone());
        }
        if spec.driver == DRIVER_NAME && spec.devices.is_some_and(|devices| !devices.is_empty()) {
            plugins.publishers.insert(node);
        }
    };
    list(&Api::all(client.clone()), slices, add).await?;
    Ok(plugins)
}

fn obstacle(pod: &Pod) -> Option<String> {
    let statuses =
        Vec::from_iter(pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten()));
    let states = || statuses.iter().filter_map(|status| status.state.as_ref());
    let reason = states().find_map(|state| state.waiting.as_ref()?.reason.clone());
    let runs = !statuses.is_empty() && states().all(|state| state.running.is_some());
    (!runs || pod.metadata.deletion_timestamp.is_some()).then(|| reason.unwrap_or("not running".into()))
}

/// Returns each GPU node's findings. A node with no sign of a GPU is checked only for a plugin pod that can't run.
pub async fn examine(client: &Client, nodes: &[Node], plugins: &Plugins) -> Vec<Entry> {
    if !plugins.is_installed {
        return vec![
            failed("gpu-dra is not installed", "install it; `kubectl gpu-dra preflight` prints the commands")
                .of("plugin"),
        ];
    }
    let has_gpus =
        |node: &Node| node.is_marked || !node.resources.is_empty() || plugins.publishers.contains(&node.name);
    let examine = async |node: &Node| {
        let mut findings = match plugins.pods.get(&node.name) {
            Some(PluginPod { obstacle: Some(obstacle), namespace, name }) => {
                let fix = format!("see `kubectl -n {namespace} describe pod {name}`, and that pod's log");
                vec![failed(format!("the plugin's pod is {obstacle}"), fix).of("plugin")]
            }
            _ if !has_gpus(node) => Vec::new(),
            None => {
                let fix = "check kubeletPlugin.nodeSelector, affinity and tolerations against the node";
                vec![failed("the node has GPUs, but no plugin pod", fix).of("plugin")]
            }
            Some(_) if !plugins.serves_gpus => {
                let reason =
                    "only ComputeDomains are served, so no GPU was checked; `status` shows the domains";
                vec![unchecked(reason).of("nodes")]
            }
            Some(pod) => {
                findings_of(client, pod).await.unwrap_or_else(|cause| vec![unchecked(cause).of("nodes")])
            }
        };
        findings.iter_mut().for_each(|entry| entry.nodes = vec![node.name.clone()]);
        findings
    };
    let all: Vec<_> = futures::stream::iter(nodes).map(examine).buffered(NODES_AT_ONCE).concat().await;
    let fix = "if some node should have GPUs, see its plugin pod's log";
    if all.is_empty() {
        vec![failed("no node shows any sign of an NVIDIA GPU", fix).of("nodes")]
    } else {
        all
    }
}

async fn findings_of(client: &Client, pod: &PluginPod) -> Result<Vec<Entry>, String> {
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    let parameters = AttachParams::default().container(GPU_CONTAINER).stderr(false);
    let started = pods.exec(&pod.name, ["gpu-dra", "doctor", "-o", "json"], &parameters);
    let mut process =
        ask("run commands in the plugin's pods", started).await.map_err(|refusal| refusal.to_string())?;
    let (mut bytes, mut stdout) =
        (Vec::new(), process.stdout().ok_or("the pod gave no output")?.take(MAX_REPORT_BYTES));
    let read = tokio::time::timeout(NODE_LIMIT, stdout.read_to_end(&mut bytes)).await;
    process.abort();
    read.map_err(|_| "its doctor did not end in time")?.map_err(|cause| cause.to_string())?;
    let mut report: Report = serde_json::from_slice(&bytes)
        .map_err(|_| "its doctor gave no report; run it in the plugin's pod")?;
    // The pod's account can't read the DeviceClasses, so this command checks them itself.
    report.findings.retain(|entry| entry.check != "classes");
    Ok(report.findings)
}
