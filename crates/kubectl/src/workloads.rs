//! What `doctor` and `preflight` look for in nodes and pods.

use api::cluster::GPU_CONTAINER;
use api::cluster::domain_names::PLUGIN_CONTAINER;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Container, Node, Pod, PodSpec};
use kube::ResourceExt;

/// Labels with which Node Feature Discovery, the GPU Operator and the clouds mark a node that has NVIDIA GPUs.
const GPU_LABELS: [&str; 6] = [
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
    "feature.node.kubernetes.io/pci-0302_10de.present",
    "feature.node.kubernetes.io/pci-0300_10de.present",
    "cloud.google.com/gke-accelerator",
    "k8s.amazonaws.com/accelerator",
];

pub fn is_labelled_for_gpus(node: &Node) -> bool {
    GPU_LABELS.iter().any(|key| node.labels().get(*key).is_some_and(|value| value != "false"))
}

/// The `nvidia.com` resources that a device plugin offers on the node.
pub fn offered_resources(node: &Node) -> impl Iterator<Item = &String> {
    let allocatable = node.status.iter().flat_map(|status| status.allocatable.iter().flatten());
    allocatable.filter(|(name, amount)| is_gpu_resource(name) && amount.0 != "0").map(|(name, _)| name)
}

/// The `nvidia.com` resources that a pod asks for. Such a resource always has a limit.
pub fn requested_resources(pod: &Pod) -> impl Iterator<Item = &String> {
    let limits =
        pod.spec.iter().flat_map(containers).filter_map(|own| own.resources.as_ref()?.limits.as_ref());
    limits.flatten().filter(|(name, amount)| is_gpu_resource(name) && amount.0 != "0").map(|(name, _)| name)
}

fn is_gpu_resource(name: &str) -> bool {
    name.starts_with("nvidia.com/gpu") || name.starts_with("nvidia.com/mig-")
}

pub fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

pub fn containers_of(set: &DaemonSet) -> impl Iterator<Item = &Container> {
    set.spec.iter().flat_map(|spec| &spec.template.spec).flat_map(containers)
}

pub fn variable<'a>(container: &'a Container, name: &str) -> Option<&'a str> {
    container.env.iter().flatten().rfind(|own| own.name == name)?.value.as_deref()
}

/// Whether the container runs one of gpu-dra's kubelet plugins, as the chart names and starts them.
pub fn is_plugin(container: &Container) -> bool {
    let command = container.args.iter().flatten().next().map(String::as_str);
    [(GPU_CONTAINER, Some("plugin")), (PLUGIN_CONTAINER, Some("compute-domain-plugin"))]
        .contains(&(&container.name, command))
}

/// `namespace/name`
pub fn title(object: &impl ResourceExt) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}
