//! The admission policy for configs, and `validate` beside the real API server and scheduler.

use serde_json::{Value, json};
use testkit::{assert_has, config_cases, wait_for};

use super::{attempt, claim, cluster, list, plugin, pod};

/// kubectl's own check of a list refuses any null.
const DRY_RUN: &str = "create --dry-run=server --validate=false";

fn with_config(kind: &str, name: &str, opaque: &Value) -> Value {
    let other = json!({"driver": "other.example.com", "parameters": {"kind": 1}});
    let config = json!({"config": [{"opaque": other}, {"opaque": opaque}]});
    let spec = match kind {
        "DeviceClass" => config,
        "ResourceClaim" => json!({"devices": config}),
        _ => json!({"spec": {"devices": config}}),
    };
    json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_shared_cases_are_judged_as_by_validate_and_by_prepare_and_old_objects_can_go() {
    let (cluster, cases) = (cluster(), config_cases());
    let kinds = [
        ("ResourceClaim", "spec.devices"),
        ("ResourceClaimTemplate", "spec.spec.devices"),
        ("DeviceClass", "spec"),
    ];
    let bad = &cases.iter().find(|case| case.field.is_some()).unwrap().opaque;
    let is_refused =
        || attempt(&cluster, DRY_RUN, &with_config("DeviceClass", "probe", bad)).contains("denied");
    wait_for("the policy", is_refused, |is_refused| *is_refused);

    cluster.run("kubectl delete validatingadmissionpolicybinding gpu-dra-configs");
    wait_for("the policy's end", is_refused, |is_refused| !is_refused);
    let mut old = kinds.map(|(kind, _)| with_config(kind, "old", bad));
    old.iter_mut().for_each(|object| object["metadata"]["finalizers"] = json!(["example.com/a"]));
    cluster.apply(&list(old));
    // The binding comes back, with the rules for ComputeDomains too.
    cluster.run(
        "helm template gpu-dra charts/gpu-dra -n gpu-dra --kube-version 1.34.0 -s templates/config-policy.yaml \
           --set resources.computeDomains.enabled=true | kubectl apply -f -
         kubectl annotate validatingadmissionpolicybinding gpu-dra-configs meta.helm.sh/release-name=gpu-dra \
           meta.helm.sh/release-namespace=gpu-dra",
    );
    let last = with_config("DeviceClass", "probe", &cases.last().unwrap().opaque);
    wait_for("the policy", || attempt(&cluster, DRY_RUN, &last), |answer| answer.contains("denied"));

    for (kind, place) in kinds {
        let objects = cases
            .iter()
            .enumerate()
            .map(|(number, case)| with_config(kind, &format!("c{number}x"), &case.opaque));
        let answers = attempt(&cluster, DRY_RUN, &list(objects));
        for (number, case) in cases.iter().enumerate() {
            let is_about_it = |line: &&str| {
                [format!("/c{number}x "), format!("\"c{number}x\"")].iter().any(|name| line.contains(name))
            };
            let refusal = |field| format!("denied request: {place}.config[1].opaque.parameters.{field} ");
            assert_has(
                answers.lines().find(is_about_it).unwrap_or(&answers),
                case.field.map_or("created".into(), refusal),
            );
        }
    }

    let old = "resourceclaim/old resourceclaimtemplate/old deviceclass/old";
    cluster.run(&format!(r#"kubectl delete --wait=false {old}; kubectl patch {old} --type merge -p '{{"metadata": {{"finalizers": null}}}}'"#));
    assert_eq!(cluster.run(&format!("kubectl get --ignore-not-found {old}")), "");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn no_selector_that_validate_refuses_gets_a_gpu_and_each_suggestion_does() {
    let cluster = cluster();
    let (c, a) = ("device.capacity['gpu.nvidia.com']", "device.attributes['gpu.nvidia.com']");
    let cases = [
        (format!("{c}.memory >= 80"), None),
        (format!("{c}.memory >= quantity('40Gi')"), None),
        (format!("{c}.memory.isGreaterThan(quantity('40GB'))"), Some("quantity('40GB')")),
        (format!("{a}.cudaComputeCapability >= '8.0'"), None),
        (format!("{a}.cudaComputeCapability.isGreaterThan(semver('8.0'))"), Some("semver('8.0')")),
        (format!("{a}.profile == '1g.5gb'"), None),
    ];
    let asking = |name: &str, expression: &str| {
        claim(
            "default",
            name,
            json!({"deviceClassName": "gpu.nvidia.com", "selectors": [{"cel": {"expression": expression}}]}),
        )
    };
    for (wrong, faulty_part) in cases {
        let file = tempfile::NamedTempFile::new().unwrap();
        testkit::write(&file, asking("wrong", &wrong).to_string());
        let report = cluster.run(&format!("! {} validate -o json {}", plugin(), file.path().display()));
        let suggestion = serde_json::from_str::<Value>(&report).unwrap()["findings"][0]["suggestion"].take();

        let answer = attempt(&cluster, "create", &asking("wrong", &wrong));
        if !answer.contains("compilation failed") {
            cluster.apply(&pod("default", "wrong"));
            let why = "kubectl get pod wrong -o jsonpath='{.status.conditions[*].message}'";
            cluster.wait_for(why, |why| why.contains("CEL runtime error"));
        }
        if let Some(suggestion) = suggestion.as_str() {
            let right = faulty_part.map_or(suggestion.into(), |part| wrong.replace(part, suggestion));
            cluster.apply(&list([asking("right", &right), pod("default", "right")]));
            cluster
                .wait_for("kubectl get resourceclaim right -o jsonpath={.status.allocation}", |allocation| {
                    !allocation.is_empty()
                });
        }
        assert_eq!(suggestion.is_null(), wrong.contains("profile"));
        cluster.delete_workloads();
    }
}
