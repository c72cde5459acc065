//! ComputeDomains on two real nodes. The cluster needs `NODES=2`, and a `NODE_GRACE_PERIOD` of under a minute.

mod faults;
mod jobs;
mod migration;
mod neighbours;
mod upgrades;

use e2e::{Cluster, SIMULATED, program};
use serde_json::{Value, json};
use testkit::wait_for;

const NODES: [&str; 2] = ["node-1", "node-2"];
const GB200: &str = "--set simulation.profile=gb200,simulation.gpus=4";
const ON: &str = "--set resources.computeDomains.enabled=true";
/// Three channels, so that a test can use them up.
const SMALL: &str = "--set imex.maxNodesPerClique=2,resources.computeDomains.channels=1536-1538,\
                     resources.computeDomains.channelQuarantineSeconds=2";

/// A cluster with no release, no domain and nothing on its nodes.
fn empty() -> Cluster {
    let cluster = Cluster::empty();
    cluster.run("kubectl -n gpu-dra delete configmaps -l gpu.nvidia.com/imex-state; kubectl annotate nodes --all gpu.nvidia.com/imex-");
    for node in NODES {
        cluster.run_on(node, "rm -rf /run/gpu-dra/* /var/run/cdi/* /var/lib/gpu-dra/* /var/lib/gpu-sim/* /var/lib/kubelet/plugins/*/*");
    }
    cluster
}

fn install(cluster: &mut Cluster, flags: &str) {
    cluster.start_install(&format!("{SIMULATED} {GB200} {SMALL} --wait=legacy {flags}"));
}

/// A new release, with both nodes ready.
fn cluster_with(flags: &str) -> Cluster {
    let mut cluster = empty();
    install(&mut cluster, &format!("{ON} {flags}"));
    wait_for_links(&cluster);
    cluster
}

/// Waits until each daemon is connected to the other, and both nodes have their tickets.
fn wait_for_links(cluster: &Cluster) {
    let ask = "/var/lib/gpu-sim/usr/bin/nvidia-imex-ctl -N -c /run/gpu-dra/imex/daemon/imex.cfg";
    cluster.wait_for(ask, |answer| answer.ends_with("Domain State: UP"));
    let reports = r"kubectl get nodes -o jsonpath='{..annotations.gpu\.nvidia\.com/imex}'";
    cluster
        .wait_for(reports, |reports| reports.matches("started").count() == 2 && !reports.contains("problem"));
}

fn starts(cluster: &Cluster) -> [String; 2] {
    NODES.map(|node| cluster.run_on(node, &format!("{} imex /var/lib/gpu-sim", program("gpu-sim").display())))
}

/// A domain whose template has the domain's name.
fn domain(name: &str, mode: &str) -> Value {
    json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomain", "metadata": {"name": name},
           "spec": {"channel": {"resourceClaimTemplate": {"name": name}, "allocationMode": mode}}})
}

fn pod(name: &str, template: &str, node: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "nodeSelector": {"kubernetes.io/hostname": node},
        "resourceClaims": [{"name": "channel", "resourceClaimTemplateName": template}],
        "containers": [{"name": "main", "image": "debian:stable-slim", "resources": {"claims": [{"name": "channel"}]}}],
    }})
}

/// Starts a domain with a pod on each node, `<name>-node-1` and `<name>-node-2`, and returns its channel.
fn start_job(cluster: &Cluster, name: &str) -> String {
    cluster.apply(&domain(name, "Single"));
    NODES.iter().for_each(|node| cluster.apply(&pod(&format!("{name}-{node}"), name, node)));
    let [first, second] = NODES.map(|node| channels_of(cluster, &format!("{name}-{node}")));
    assert_eq!(first, second);
    first
}

fn channels_of(cluster: &Cluster, pod: &str) -> String {
    cluster.exec(pod, "ls /dev/nvidia-caps-imex-channels")
}

/// Waits for a domain's status and that of each of its nodes, such as `Ready Ready Ready`. Returns the domain.
#[track_caller]
fn wait_for_status(cluster: &Cluster, name: &str, wanted: &str) -> Value {
    let summary = |domain: &Value| {
        let nodes = domain["status"]["nodes"].as_array().into_iter().flatten();
        Vec::from_iter([&domain["status"]].into_iter().chain(nodes).filter_map(|own| own["status"].as_str()))
            .join(" ")
    };
    wait_for(wanted, || cluster.get(&format!("computedomain {name}")), |domain| summary(domain) == wanted)
}

#[track_caller]
fn wait_for_reason(cluster: &Cluster, name: &str, text: &str) {
    let reason = format!(
        r"kubectl get computedomain {name} -o jsonpath='{{..annotations.gpu\.nvidia\.com/not-ready}}'"
    );
    cluster.wait_for(&reason, |reason| reason.contains(text));
}

#[track_caller]
fn wait_for_event(cluster: &Cluster, object: &str, text: &str) {
    let events = format!(
        "kubectl get events -A --field-selector involvedObject.name={object} -o jsonpath={{..message}}"
    );
    cluster.wait_for(&events, |events| events.contains(text));
}

/// Deletes every pod and domain, and waits until nothing of them is left.
fn end_everything(cluster: &Cluster) {
    cluster.run("kubectl delete computedomains -A --all --timeout=2m");
    cluster.delete_workloads();
    cluster.wait_for("kubectl get configmaps -A -l resource.nvidia.com/computeDomain -o name", str::is_empty);
    let left = "find /var/lib/kubelet/plugins/compute-domain.nvidia.com/claims -type f; find /var/run/cdi -name '*compute-domain*'";
    wait_for("the nodes' clean-up", || NODES.map(|node| cluster.run_on(node, left)), |left| *left == [""; 2]);
}
