//! The commands that move this cluster to gpu-dra.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::stack::Stack;
use crate::access::Access;

/// Helm's annotations on each object of a release.
pub const RELEASE: &str = "meta.helm.sh/release-name";
const RELEASE_NAMESPACE: &str = "meta.helm.sh/release-namespace";
/// The file for the Go driver's values. The user may have a `values.yaml` of their own.
pub const VALUES_FILE: &str = "go-driver-values.yaml";
const DEPLOY_LABEL: &str = "nvidia.com/gpu.deploy.device-plugin";
const NODES_AT_ONCE: usize = 20;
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

/// Shell lines that are safe to paste at once: a failure stops the rest, and what needs a look first is a comment.
pub fn of(stack: &Stack, access: &Access, Target { image, chart }: &Target) -> Vec<String> {
    let kubeconfig = access.kubeconfig.as_ref().map(|path| format!("--kubeconfig={}", path.display()));
    let line = |context_flag: &str, words: &[&str]| {
        let place = kubeconfig
            .clone()
            .into_iter()
            .chain(access.context.as_ref().map(|name| format!("{context_flag}={name}")));
        Vec::from_iter(words.iter().map(|word| quoted(word)).chain(place.map(|flag| quoted(&flag)))).join(" ")
    };
    let helm = |words: &[&str]| format!("helm {}", line("--kube-context", words));
    let kubectl = |words: &[&str]| format!("kubectl {}", line("--context", words));
    let values = values(stack, image);
    let mut install = vec!["upgrade", "--install", "gpu-dra", chart, "-n", "gpu-dra", "--create-namespace"];
    install.extend(values.iter().flat_map(|value| ["--set", value]));
    let pods = ["-n", "gpu-dra", "wait", "pods", "-l", "app.kubernetes.io/instance=gpu-dra"];
    let wait_for = |flags: &[&str]| kubectl(&[&pods[..], flags].concat());
    let exist = wait_for(&["--for=create"]);
    // The pods are not ready while another driver serves, but they must run before that one goes.
    let wait = wait_for(&["--for=jsonpath={.status.phase}=Running", "--timeout=10m"]);

    let (mut steps, mut later) = (Vec::new(), Vec::new());
    if let Some(annotations) = stack.go_driver().map(ResourceExt::annotations) {
        let Some((release, namespace)) = annotations.get(RELEASE).zip(annotations.get(RELEASE_NAMESPACE))
        else {
            return steps;
        };
        steps = vec![
            helm(&["get", "values", release, "-n", namespace, "-o", "yaml"]) + " > " + VALUES_FILE,
            helm(&[&install[..], &["-f", VALUES_FILE, "--take-ownership", "--force-conflicts"]].concat()),
            exist,
            wait,
            helm(&["uninstall", release, "-n", namespace]),
            helm(&["upgrade", "gpu-dra", chart, "-n", "gpu-dra", "--reuse-values"]),
        ];
    } else if stack.gpu_dra().is_none() {
        steps = vec![helm(&install), exist, wait];
    }
    let served = stack.nodes.iter().filter(|node| !node.resources.is_empty() && !stack.keeps_device_plugin());
    if let [trial, rest @ ..] = &Vec::from_iter(served.map(|node| node.name.as_str()))[..] {
        for (set, patch) in stack.device_plugins().filter_map(|set| Some((set, avoidance(set)?))) {
            let namespace = set.namespace().unwrap_or_default();
            steps.push(kubectl(&[
                "-n",
                &namespace,
                "patch",
                "daemonset",
                &set.name_any(),
                "-p",
                &patch.to_string(),
            ]));
        }
        let label = |nodes: &[&str]| {
            kubectl(&[&["label", "--overwrite", "node"], nodes, &[&format!("{DEPLOY_LABEL}=false")]].concat())
        };
        steps.push(label(&[trial]));
        later.extend(
            (!rest.is_empty())
                .then(|| format!("# Once a new pod has had a GPU on {trial}, move the other nodes:")),
        );
        later.extend(rest.chunks(NODES_AT_ONCE).map(|nodes| format!("# {}", label(nodes))));
    }
    let chained = steps.into_iter().map(|step| step + " &&");
    chained.chain([kubectl(&["gpu-dra", "doctor"])]).chain(later).collect()
}

fn values(stack: &Stack, image: &str) -> Vec<String> {
    let has_go_values = stack.go_driver().is_some();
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

/// A word of a POSIX shell.
fn quoted(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:=@+".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
