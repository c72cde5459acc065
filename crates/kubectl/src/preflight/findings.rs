//! What would break.

use api::cluster::prerequisites::{FIRST_MINOR, FIRST_SOUND_KUBELET};
use kube::ResourceExt;
use output::finding::{Entry, Finding, Report, failed, note, ok, unchecked};
use output::text::{counted, some_of};
use semver::Version;

use super::commands::{RELEASE, VALUES_FILE};
use super::stack::{GpuNode, Stack};
use crate::workloads::{containers_of, title, variable};

type Test<'a> = &'a dyn Fn(&GpuNode) -> bool;

pub fn of(stack: &Stack) -> Report {
    let checks = [
        ("stack", present(stack)),
        ("resources", resources(stack)),
        ("pods", pods(stack)),
        ("go-driver", go_driver(stack)),
    ];
    let general = checks
        .into_iter()
        .flat_map(|(check, findings)| findings.into_iter().map(move |finding| finding.of(check)));
    Report::of(general.chain(nodes(stack)).collect())
}

fn present(stack: &Stack) -> Vec<Finding> {
    let drivers = [("the Go driver", stack.go_driver()), ("gpu-dra", stack.gpu_dra())];
    let parts = stack.device_plugins().map(|set| ("NVIDIA's device plugin", Some(set))).chain(drivers);
    let parts = parts.filter_map(|(name, set)| Some(ok(format!("{name} runs as {}", title(set?)))));
    let version = match stack.minor {
        Some(minor @ FIRST_MINOR..) => ok(format!(
            "the cluster has Kubernetes 1.{minor}, and {}",
            counted(stack.nodes.len(), "GPU node")
        )),
        _ => failed("the API server is older than Kubernetes 1.34", "upgrade the cluster first"),
    };
    std::iter::once(version).chain(parts).collect()
}

fn some_pods(pods: &[String]) -> String {
    format!("{} ({})", counted(pods.len(), "pod"), some_of(pods, 3))
}

fn resources(stack: &Stack) -> Vec<Finding> {
    let finding = |(name, pods): (&String, &Vec<String>)| {
        let detail = format!("{name} is requested by {}", some_pods(pods));
        match &stack.serves_resources {
            _ if stack.keeps_device_plugin() => ok(format!("{detail}, and stays with the device plugin")),
            _ if name.ends_with(".shared") => failed(
                format!("{detail}, and gpu-dra has no such resource"),
                "have them claim a fraction of a GPU",
            ),
            Ok(true) => ok(format!(
                "{detail}, which keeps working if the scheduler and the kubelets have the gate DRAExtendedResource too"
            )),
            Ok(false) => failed(
                format!(
                    "{detail}, whose successors would stay Pending, because the feature gate DRAExtendedResource is off"
                ),
                "turn the gate on in the whole cluster, upgrade to Kubernetes 1.36, or have the pods use ResourceClaims",
            ),
            Err(refusal) => {
                unchecked(format!("{detail}, which needs the gate DRAExtendedResource, and {refusal}"))
            }
        }
    };
    stack.pods.by_resource.iter().map(finding).collect()
}

fn pods(Stack { pods, .. }: &Stack) -> Vec<Finding> {
    let remarks = [
        (
            &pods.by_variable,
            "NVIDIA_VISIBLE_DEVICES alone gives GPUs to",
            "Without NVIDIA's runtime, or with enforcement, they need a claim or an exemption",
        ),
        (
            &pods.by_runtime_class,
            "NVIDIA's runtime class is named by",
            "Remove runtimeClassName before that runtime goes",
        ),
        (
            &pods.by_label,
            "a label such as nvidia.com/gpu.product is selected by",
            "gpu-dra sets none, so keep GPU Feature Discovery, or select in a claim",
        ),
    ];
    let remarks = remarks.into_iter().filter(|(pods, ..)| !pods.is_empty());
    remarks.map(|(pods, what, advice)| note(format!("{what} {}. {advice}", some_pods(pods)))).collect()
}

fn go_driver(stack: &Stack) -> Vec<Finding> {
    let fix = "correct it; `kubectl gpu-dra validate` checks a manifest";
    let mut findings = Vec::from_iter(stack.bad_configs.iter().take(20).map(|cause| failed(cause, fix)));
    let Some(set) = stack.go_driver() else { return findings };
    let has = |name, text| {
        containers_of(set).any(|own| variable(own, name).is_some_and(|value| value.contains(text)))
    };
    for (is_set, value) in [
        (has("FEATURE_GATES", "DRAListTypeAttributes=true"), "featureGates.DRAListTypeAttributes"),
        (has("ALT_PROC_DEVICES_PATH", "/"), "altProcDevices"),
    ] {
        findings.extend(is_set.then(|| {
            failed(
                format!("the Go driver has {value}, which gpu-dra lacks"),
                format!("remove it from {VALUES_FILE}"),
            )
        }));
    }
    if !set.annotations().contains_key(RELEASE) {
        let fix = "follow the migration guide with the values that you installed it with";
        findings.push(failed("Helm did not install the Go driver, so no command can be printed", fix));
    }
    if !stack.domains.is_empty() {
        let domains = counted(stack.domains.len(), "ComputeDomain");
        findings.push(note(format!(
            "the running jobs of {domains} finish where they are, but can't replace a pod"
        )));
    }
    findings
}

fn nodes(stack: &Stack) -> Vec<Entry> {
    let is_old = |node: &GpuNode| {
        Version::parse(node.info.kubelet_version.trim_start_matches('v'))
            .is_ok_and(|own| (own.minor, own.patch) < FIRST_SOUND_KUBELET)
    };
    let has_containerd = |node: &GpuNode, versions: &[&str]| {
        versions.iter().any(|version| {
            node.info.container_runtime_version.starts_with(&format!("containerd://{version}."))
        })
    };
    let is_partitioned = |node: &GpuNode| {
        node.labels.get("nvidia.com/mig.config").is_some_and(|config| config != "all-disabled")
    };
    let checks: [(&str, Test<'_>, Finding); 5] = [
        ("kubelet", &is_old, failed("the kubelet is older than 1.34.2", "upgrade it")),
        (
            "runtime",
            &|node| has_containerd(node, &["1.4", "1.5", "1.6"]),
            failed("containerd has no CDI before 1.7", "upgrade it"),
        ),
        (
            "runtime",
            &|node| has_containerd(node, &["1.7"]),
            unchecked("containerd 1.7 needs `enable_cdi = true`, which shows only on the node"),
        ),
        (
            "mig",
            &is_partitioned,
            note(
                "the MIG manager's partitions are published as they are; stop it before you set mig.mode=apply or DynamicMIG",
            ),
        ),
        (
            "sharing",
            &|node| node.labels.get("nvidia.com/gpu.replicas").is_some_and(|replicas| replicas != "1"),
            note(
                "GPUs are time-sliced, and each pod would get a whole one instead. consumableShares shares them again, but on every node, and needs the gate DRAConsumableCapacity",
            ),
        ),
    ];
    let entry = |(check, applies, finding): (_, Test<'_>, Finding)| {
        let nodes =
            Vec::from_iter(stack.nodes.iter().filter(|node| applies(node)).map(|node| node.name.clone()));
        (!nodes.is_empty()).then(|| finding.on(check, nodes))
    };
    checks.into_iter().filter_map(entry).collect()
}
