//! The commands that move this cluster to gpu-dra.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::stack::Stack;

/// Helm's annotations on each object of a release.
pub const RELEASE: &str = "meta.helm.sh/release-name";
const RELEASE_NAMESPACE: &str = "meta.helm.sh/release-namespace";
const DEPLOY_LABEL: &str = "nvidia.com/gpu.deploy.device-plugin";
const MIG_RESOURCE: &str = "nvidia.com/mig-";

#[derive(clap::Args)]
pub struct Target {
    /// The repository of your gpu-dra image, for the commands that are printed
    #[arg(long, default_value = "registry.example.com/gpu-dra", value_name = "REPOSITORY")]
    image: String,
    /// The chart's directory, archive or URL, for the commands that are printed
    #[arg(long, default_value = "charts/gpu-dra", value_name = "CHART")]
    chart: String,
}

pub fn of(stack: &Stack, Target { image, chart }: &Target) -> Vec<String> {
    let mut commands = Vec::new();
    let go_release = stack
        .go_driver()
        .and_then(|set| Some((set.annotations().get(RELEASE)?, set.annotations().get(RELEASE_NAMESPACE)?)));
    let values = values(stack, image, go_release.is_some());
    let mut install =
        vec!["helm", "upgrade", "--install", "gpu-dra", chart, "-n", "gpu-dra", "--create-namespace"];
    install.extend(values.iter().flat_map(|value| ["--set", value]));
    if let Some((release, namespace)) = go_release {
        commands.push(
            line(&["helm", "get", "values", release, "-n", namespace, "-o", "yaml"]) + " > values.yaml",
        );
        commands.push(line(
            &[&install[..], &["-f", "values.yaml", "--take-ownership", "--force-conflicts"]].concat(),
        ));
        commands.push(line(&["helm", "uninstall", release, "-n", namespace]));
        commands.push(line(&["helm", "upgrade", "gpu-dra", chart, "-n", "gpu-dra", "--reuse-values"]));
    } else if stack.gpu_dra().is_none() {
        commands.push(line(&install));
    }
    // A cluster whose Go driver serves only ComputeDomains keeps its values, and so its device plugin.
    if let Some(set) = stack.device_plugin().filter(|_| go_release.is_none()) {
        if let Some(patch) = avoidance(set) {
            let namespace = set.namespace().unwrap_or_default();
            commands.push(line(&[
                "kubectl",
                "-n",
                &namespace,
                "patch",
                "daemonset",
                &set.name_any(),
                "-p",
                &patch.to_string(),
            ]));
        }
        let served = Vec::from_iter(
            stack.nodes.iter().filter(|node| !node.resources.is_empty()).map(|node| node.name.as_str()),
        );
        // One node comes first, as a trial.
        let (trial, rest) = served.split_at(served.len().min(1));
        for nodes in [trial].into_iter().chain(rest.chunks(20)).filter(|nodes| !nodes.is_empty()) {
            commands.push(line(
                &[&["kubectl", "label", "--overwrite", "node"], nodes, &[&format!("{DEPLOY_LABEL}=false")]]
                    .concat(),
            ));
        }
    }
    commands.push(line(&["kubectl", "gpu-dra", "doctor"]));
    commands
}

fn values(stack: &Stack, image: &str, has_go_values: bool) -> Vec<String> {
    let list = |name: &str, items: BTreeSet<String>| {
        (!items.is_empty()).then(|| format!("{name}={{{}}}", Vec::from_iter(items).join(",")))
    };
    let offered = stack.nodes.iter().flat_map(|node| &node.resources).chain(stack.pods.by_resource.keys());
    let profiles =
        offered.filter_map(|name| name.strip_prefix(MIG_RESOURCE)).filter(|name| !name.ends_with(".shared"));
    let wants_all = stack.domains.iter().filter(|domain| domain.wants_all_channels());
    let values = [
        Some(format!("image.repository={image}")),
        has_go_values.then(|| "image.tag=".into()),
        stack.driver_root().filter(|_| !has_go_values).map(|root| format!("nvidiaDriverRoot={root}")),
        stack.replicas().filter(|_| !has_go_values).map(|replicas| format!("consumableShares={replicas}")),
        list("extendedResources.migProfiles", profiles.map(String::from).collect()),
        stack.go_driver_serves_domains().then(|| "resources.computeDomains.enabled=true".into()),
        list(
            "resources.computeDomains.allChannelsNamespaces",
            wants_all.filter_map(ResourceExt::namespace).collect(),
        ),
    ];
    values.into_iter().flatten().collect()
}

/// The patch that keeps the device plugin off the labelled nodes. The GPU Operator's needs none.
fn avoidance(set: &DaemonSet) -> Option<Value> {
    let pod = json!(set.spec.as_ref()?.template.spec);
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let terms = pod["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"].as_array().cloned();
    let mut terms = terms.filter(|terms| !terms.is_empty()).unwrap_or(vec![json!({})]);
    if !pod["nodeSelector"][DEPLOY_LABEL].is_null() || json!(terms).to_string().contains(DEPLOY_LABEL) {
        return None;
    }
    for term in &mut terms {
        let mut expressions = term["matchExpressions"].as_array().cloned().unwrap_or_default();
        expressions.push(json!({"key": DEPLOY_LABEL, "operator": "NotIn", "values": ["false"]}));
        term["matchExpressions"] = expressions.into();
    }
    Some(
        json!({"spec": {"template": {"spec": {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}}}}),
    )
}

fn line(words: &[&str]) -> String {
    Vec::from_iter(words.iter().map(|word| quoted(word))).join(" ")
}

/// A word of a POSIX shell.
fn quoted(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=@+".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
