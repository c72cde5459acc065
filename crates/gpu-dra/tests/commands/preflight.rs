//! `preflight` against stand-ins for clusters that have the device plugin or the Go driver.

use serde_json::{Value, json};
use testkit::assert_has;

use crate::gpu_dra;
use crate::status::scripted;

/// Answers a list by its resource, and refuses any write but a dry run, which drops what a gate guards.
fn answer(request: &str, lists: &[(&str, Value)]) -> (u16, Value) {
    let mut version = json!(k8s_openapi::apimachinery::pkg::version::Info::default());
    version["minor"] = "34+".into();
    match lists.iter().find(|(resource, _)| request.contains(&format!("/{resource}?"))) {
        _ if request.starts_with("GET /version") => (200, version),
        _ if request.starts_with("POST") && request.contains("dryRun=All") => {
            (201, json!({"metadata": {}, "spec": {}}))
        }
        _ if !request.starts_with("GET") => (500, json!({})),
        found => (200, json!({"metadata": {}, "items": found.map_or(json!([]), |(_, items)| items.clone())})),
    }
}

fn daemon_set(metadata: Value, pod: Value) -> Value {
    json!({"metadata": metadata, "spec": {"selector": {}, "template": {"spec": pod}}})
}

/// Whether it passed, and its text with single spaces.
fn preflight(answer: fn(&str) -> (u16, Value)) -> (bool, String) {
    let kubeconfig = scripted(answer);
    let output = gpu_dra("preflight")
        .args(["--image", "r/gpu-dra", "--kubeconfig"])
        .arg(kubeconfig.path())
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    let flag = format!(" --kubeconfig={}", kubeconfig.path().display());
    let commands = text.lines().filter(|line| line.starts_with("  helm") || line.starts_with("  kubectl"));
    assert!(
        commands
            .clone()
            .all(|line| line.contains(&flag) && (line.ends_with(" &&") || line.contains("doctor"))),
        "{text}"
    );
    (output.status.success(), testkit::single_spaced(&text.replace(&flag, "")))
}

#[test]
fn with_the_device_plugin_it_names_what_breaks_and_keeps_the_daemon_sets_own_terms() {
    let (passed, text) = preflight(|request| {
        let node = |name, kubelet, runtime| {
            let mut info = json!(k8s_openapi::api::core::v1::NodeSystemInfo::default());
            (info["kubeletVersion"], info["containerRuntimeVersion"]) = (json!(kubelet), json!(runtime));
            let allocatable = json!({"nvidia.com/gpu": "8", "nvidia.com/mig-1g.24gb": "1"});
            json!({"metadata": {"name": name}, "status": {"allocatable": allocatable, "nodeInfo": info}})
        };
        let terms =
            json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "pool", "operator": "Exists"}]}]});
        let pod = json!({"containers": [], "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}});
        let sets = json!([
            daemon_set(json!({"namespace": "kube-system", "name": "nvidia-device-plugin"}), pod),
            daemon_set(json!({"name": "driver"}), json!({"containers": [{"name": "nvidia-driver-ctr"}]})),
        ]);
        let pod = |name, container| json!({"metadata": {"namespace": "ml", "name": name}, "spec": {"containers": [container], "runtimeClassName": "nvidia"}});
        let pods = json!([
            pod("train", json!({"name": "a", "resources": {"limits": {"nvidia.com/gpu": "1"}}})),
            pod("watch", json!({"name": "a", "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]})),
        ]);
        let nodes =
            json!([node("a", "v1.34.1", "containerd://1.6.9"), node("b", "v1.34.3", "containerd://2.1.0")]);
        answer(request, &[("daemonsets", sets), ("pods", pods), ("nodes", nodes)])
    });
    assert!(!passed);
    for part in [
        "FAILED resources nvidia.com/gpu is requested by 1 pod (ml/train), whose successors would stay Pending",
        "alone gives GPUs to 1 pod (ml/watch)",
        "runtime class is named by 2 pods",
        "FAILED kubelet the kubelet is older than 1.34.2\n on 1 node: a\n",
        "FAILED runtime containerd has no CDI before 1.7\n on 1 node: a\n",
        "--set image.repository=r/gpu-dra --set nvidiaDriverRoot=/run/nvidia/driver --set 'extendedResources.migProfiles={1g.24gb}' &&\n",
        r#"[{"key":"pool","operator":"Exists"},{"key":"nvidia.com/gpu.deploy.device-plugin","operator":"NotIn""#,
        "kubectl label --overwrite node a nvidia.com/gpu.deploy.device-plugin=false &&\n kubectl gpu-dra doctor\n # Once",
        "# kubectl label --overwrite node b ",
    ] {
        assert_has(&text, part);
    }
}

#[test]
fn with_the_go_driver_it_prints_that_release_and_keeps_its_name_out_of_the_shell() {
    let (passed, text) = preflight(|request| {
        let helm = json!({"meta.helm.sh/release-name": "a'; b", "meta.helm.sh/release-namespace": "nvidia"});
        let container = json!({"name": "compute-domains", "args": ["compute-domain-kubelet-plugin -v 4"]});
        let set = daemon_set(
            json!({"namespace": "nvidia", "name": "go", "annotations": helm}),
            json!({"containers": [container]}),
        );
        let domain = json!({"metadata": {"namespace": "ml", "name": "all"}, "spec": {"channel": {"allocationMode": "All"}}});
        let pod = json!({"metadata": {"name": "a"}, "spec": {"containers": [{"name": "a", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]}});
        let node = json!({"metadata": {"name": "a"}, "status": {"allocatable": {"nvidia.com/gpu": "8"}}});
        let lists = [("daemonsets", set), ("computedomains", domain), ("pods", pod), ("nodes", node)];
        answer(request, &lists.map(|(resource, object)| (resource, json!([object]))))
    });
    assert!(passed && !text.contains("kubectl label"), "{text}");
    for part in [
        "the Go driver runs as nvidia/go",
        r"helm get values 'a'\''; b' -n nvidia -o yaml > go-driver-values.yaml",
        "--set image.tag= --set resources.computeDomains.enabled=true --set 'resources.computeDomains.allChannelsNamespaces={ml}' -f go-driver-values.yaml --take-ownership",
        r"=Running' --timeout=10m &&",
        "stays with the device plugin",
        r"helm uninstall 'a'\''; b' -n nvidia",
    ] {
        assert_has(&text, part);
    }
}

#[test]
fn without_commands_it_announces_none() {
    let (passed, text) = preflight(|request| {
        let container = json!({"name": "compute-domains", "args": ["compute-domain-kubelet-plugin -v 4"]});
        let set =
            daemon_set(json!({"namespace": "nvidia", "name": "go"}), json!({"containers": [container]}));
        answer(request, &[("daemonsets", json!([set]))])
    });
    assert_has(&text, "Helm did not install the Go driver");
    assert!(!passed && !text.contains("Once nothing fails"), "{text}");
}
