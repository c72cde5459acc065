//! Reads what gives pods their GPUs today, and what depends on it.

use std::collections::{BTreeMap, BTreeSet};

use api::cluster::ComputeDomain;
use api::cluster::prerequisites::minor_of;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Container, Node, NodeSystemInfo, Pod};
use k8s_openapi::api::resource::v1::{
    DeviceClaim, DeviceClass, DeviceClassSpec, ResourceClaim, ResourceClaimTemplate, ResourceSlice,
};
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};

use crate::access::{Refusal, ask, gather, list};
use crate::gpu_driver::DRIVER_NAME;
use crate::workloads::{
    containers, containers_of, is_labelled_for_gpus, is_plugin, offered_resources, requested_resources,
    title, variable,
};

pub struct Stack {
    pub minor: Option<u64>,
    /// Whether the API server has the gate `DRAExtendedResource`.
    pub serves_resources: Result<bool, Refusal>,
    pub nodes: Vec<GpuNode>,
    pub daemon_sets: Vec<DaemonSet>,
    pub pods: Pods,
    /// Each claim or template whose config this driver would refuse, with the reason.
    pub bad_configs: Vec<String>,
    pub domains: Vec<ComputeDomain>,
}

pub struct GpuNode {
    pub name: String,
    pub info: NodeSystemInfo,
    /// What a device plugin offers here.
    pub resources: Vec<String>,
    pub labels: BTreeMap<String, String>,
}

/// The pods that have not ended, by what they depend on.
#[derive(Default)]
pub struct Pods {
    pub by_resource: BTreeMap<String, Vec<String>>,
    /// Those that get GPUs from NVIDIA's runtime, without asking the scheduler.
    pub by_variable: Vec<String>,
    pub by_runtime_class: Vec<String>,
    /// Those that select nodes by the labels of GPU Feature Discovery.
    pub by_label: Vec<String>,
}

impl Stack {
    pub async fn read(client: &Client) -> Result<Self, Refusal> {
        let version = ask("read the cluster's version", client.apiserver_version()).await?;
        let daemon_sets = gather(client, "", Some).await?;
        let mut pods = Pods::default();
        let live = ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed");
        list(&Api::all(client.clone()), live, |pod| pods.add(&pod)).await?;
        let of_claim = |claim: ResourceClaim| bad_config(claim.spec.devices.as_ref()?, "claim", &claim);
        let of_template =
            |own: ResourceClaimTemplate| bad_config(own.spec.spec.devices.as_ref()?, "template", &own);
        let bad_configs = [
            if_served(gather(client, "", of_template).await)?,
            if_served(gather(client, "", of_claim).await)?,
        ];
        let hosts = BTreeSet::from_iter(if_served(gather(client, "", node_of_slice).await)?);
        Ok(Self {
            minor: minor_of(&version),
            serves_resources: keeps_resource_names(client).await,
            nodes: gather(client, "", |node| GpuNode::of(&node, &hosts)).await?,
            domains: if_served(gather(client, "", Some).await)?,
            bad_configs: bad_configs.concat(),
            daemon_sets,
            pods,
        })
    }

    /// The first DaemonSet with such a container.
    fn running(&self, is_it: impl Fn(&Container) -> bool) -> Option<&DaemonSet> {
        self.daemon_sets.iter().find(|set| containers_of(set).any(&is_it))
    }

    pub fn gpu_dra(&self) -> Option<&DaemonSet> {
        self.running(is_plugin)
    }

    pub fn go_driver(&self) -> Option<&DaemonSet> {
        self.running(|container| {
            starts(container, "gpu-kubelet-plugin") || starts(container, "compute-domain-kubelet-plugin")
        })
    }

    /// A Go driver that serves only ComputeDomains passes that setting on, so the GPUs stay with the device plugin.
    pub fn keeps_device_plugin(&self) -> bool {
        self.go_driver().is_some()
            && self.running(|container| starts(container, "gpu-kubelet-plugin")).is_none()
    }

    pub fn go_driver_serves_domains(&self) -> bool {
        self.running(|container| starts(container, "compute-domain-kubelet-plugin")).is_some()
    }

    pub fn device_plugins(&self) -> impl Iterator<Item = &DaemonSet> {
        let is_named = |name: &str| {
            name.contains("nvidia")
                && name.contains("device-plugin")
                && !["mps", "sandbox", "discovery"].iter().any(|other| name.contains(other))
        };
        self.daemon_sets.iter().filter(move |set| is_named(&set.name_any()))
    }

    /// The host directory of the NVIDIA driver, unless that is `/`.
    pub fn driver_root(&self) -> Option<&'static str> {
        let by_operator = self.running(|container| container.name == "nvidia-driver-ctr");
        let is_gke =
            self.nodes.iter().any(|node| node.labels.contains_key("cloud.google.com/gke-accelerator"));
        by_operator.map(|_| "/run/nvidia/driver").or(is_gke.then_some("/home/kubernetes/bin/nvidia"))
    }
}

fn starts(container: &Container, program: &str) -> bool {
    container.command.iter().chain(&container.args).flatten().any(|word| word.contains(program))
}

/// A kind that the cluster does not serve has no objects.
fn if_served<T>(listed: Result<Vec<T>, Refusal>) -> Result<Vec<T>, Refusal> {
    listed.or_else(|refusal| if refusal.is_not_found() { Ok(Vec::new()) } else { Err(refusal) })
}

fn node_of_slice(slice: ResourceSlice) -> Option<String> {
    let has_devices = slice.spec.devices.is_some_and(|devices| !devices.is_empty());
    slice.spec.node_name.filter(|_| has_devices && slice.spec.driver.ends_with(".nvidia.com"))
}

fn bad_config(devices: &DeviceClaim, noun: &str, owner: &impl ResourceExt) -> Option<String> {
    let ours = devices
        .config
        .iter()
        .flatten()
        .filter_map(|config| config.opaque.as_ref())
        .filter(|own| own.driver == DRIVER_NAME);
    let mistakes = ours.filter_map(|own| api::Config::decode(&own.parameters.0).err()).next()?;
    Some(format!("{noun} {}: {mistakes}", title(owner)))
}

/// With the gate off, a dry run drops the field.
async fn keeps_resource_names(client: &Client) -> Result<bool, Refusal> {
    let class = DeviceClass {
        metadata: ObjectMeta { generate_name: Some("dry-run-".into()), ..Default::default() },
        spec: DeviceClassSpec {
            extended_resource_name: Some("example.com/dry-run".into()),
            ..Default::default()
        },
    };
    let (classes, dry_run) = (Api::all(client.clone()), PostParams { dry_run: true, ..Default::default() });
    match ask("create a DeviceClass in a dry run", classes.create(&dry_run, &class)).await {
        Err(refusal) if refusal.is_not_found() => Ok(false),
        kept => Ok(kept?.spec.extended_resource_name.is_some()),
    }
}

impl GpuNode {
    fn of(node: &Node, hosts: &BTreeSet<String>) -> Option<Self> {
        let (name, resources) = (node.name_any(), Vec::from_iter(offered_resources(node).cloned()));
        let info = node.status.as_ref().and_then(|status| status.node_info.clone()).unwrap_or_default();
        (is_labelled_for_gpus(node) || !resources.is_empty() || hosts.contains(&name)).then(|| Self {
            name,
            info,
            resources,
            labels: node.labels().clone(),
        })
    }
}

impl Pods {
    fn add(&mut self, pod: &Pod) {
        let (Some(spec), resources) = (&pod.spec, BTreeSet::from_iter(requested_resources(pod))) else {
            return;
        };
        resources
            .iter()
            .for_each(|name| self.by_resource.entry((*name).clone()).or_default().push(title(pod)));
        // NVIDIA's own DaemonSets use the runtime, and are not the users' to change.
        if pod.owner_references().iter().any(|owner| {
            owner.kind == "DaemonSet" && (owner.name.contains("nvidia") || owner.name.contains("gpu-"))
        }) {
            return;
        }
        let asks = |own: &Container| {
            variable(own, "NVIDIA_VISIBLE_DEVICES").is_some_and(|all| !["", "void", "none"].contains(&all))
        };
        let is_discovered = |key: &String| {
            ["product", "memory", "family", "count"].iter().any(|end| *key == format!("nvidia.com/gpu.{end}"))
        };
        let required = spec.affinity.iter().filter_map(|own| {
            own.node_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_ref()
        });
        let terms = required
            .flat_map(|own| &own.node_selector_terms)
            .flat_map(|term| term.match_expressions.iter().flatten());
        let mut keys = spec.node_selector.iter().flat_map(BTreeMap::keys).chain(terms.map(|term| &term.key));
        for (list, is_in) in [
            (
                &mut self.by_variable,
                resources.is_empty() && spec.resource_claims.is_none() && containers(spec).any(asks),
            ),
            (
                &mut self.by_runtime_class,
                spec.runtime_class_name.as_ref().is_some_and(|name| name.starts_with("nvidia")),
            ),
            (&mut self.by_label, keys.any(is_discovered)),
        ] {
            list.extend(is_in.then(|| title(pod)));
        }
    }
}
