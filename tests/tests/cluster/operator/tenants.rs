//! What a tenant sees, and what a quota lets them have.

use serde_json::json;
use testkit::{assert_has, single_spaced};

use super::{attempt, claim, cluster, list, plugin, pod};

fn namespace(name: &str) -> String {
    format!(
        "kubectl create namespace {name} --dry-run=client -o yaml | kubectl apply -f -
         kubectl -n {name} wait --for=create serviceaccount/default"
    )
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_tenant_sees_their_claims_what_is_free_and_why_they_wait_and_nothing_of_others() {
    let cluster = cluster();
    cluster.run(&[namespace("mine"), namespace("secret")].join("\n"));
    let gpus = |count: u32| json!({"deviceClassName": "gpu.nvidia.com", "count": count});
    let asks = [("secret", "secret-job", 2), ("mine", "small", 1), ("mine", "large", 2)];
    cluster.apply(&list(asks.iter().map(|(namespace, name, count)| claim(namespace, name, gpus(*count)))));
    cluster.apply(&list(asks[..2].iter().map(|(namespace, name, _)| pod(namespace, name))));

    let kubeconfig = tempfile::NamedTempFile::new().unwrap();
    let kubeconfig = kubeconfig.path().display();
    cluster.run(&format!(
        "kubectl -n mine create rolebinding view --clusterrole view --serviceaccount mine:default --dry-run=client -o yaml | kubectl apply -f -
         token=$(kubectl -n mine create token default); kubectl config view --raw > {kubeconfig}; export KUBECONFIG={kubeconfig}
         kubectl config set-credentials tenant --token $token; kubectl config set-context --current --user tenant --namespace mine"
    ));
    let status = format!("{} status --kubeconfig {kubeconfig}", plugin());
    let text = single_spaced(
        &cluster.wait_for(&format!("{status} 2>&1"), |text| text.contains("4 GPUs, 1 free, 3 held")),
    );
    assert_has(&text, "mine/small small exclusive");
    assert_has(&text, "mine/large all taken");
    assert!(!text.contains("warning"), "{text}");
    let map =
        "kubectl -n gpu-dra get configmap gpu-dra-usage -o jsonpath='{.binaryData.*}' | base64 -d | gunzip";
    for all in [cluster.run(&format!("{status} -o json")), cluster.run(map)] {
        assert!(all.contains("gpu-") && !all.contains("secret"), "{all}");
    }
    let refused =
        cluster.run(&format!("! {status} -n secret 2>&1; {} doctor --kubeconfig {kubeconfig}", plugin()));
    assert_has(&refused, "may not list resourceclaims in the namespace secret");
    assert!(refused.contains("this account may not list nodes") && !refused.contains("403"), "{refused}");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_guides_quota_limits_a_namespaces_gpus() {
    let cluster = cluster();
    cluster
        .run(&format!("{}\nkubectl -n limited apply -f deploy/quota/four-gpus.yaml", namespace("limited")));
    cluster.wait_for("kubectl -n limited get resourcequota gpus -o jsonpath={.status.used}", |used| {
        used.contains("devices")
    });
    let create = |name, exactly| attempt(&cluster, "create", &claim("limited", name, exactly));
    assert_has(create("three", json!({"deviceClassName": "gpu.nvidia.com", "count": 3})), "created");
    for (exactly, charge) in [
        (
            json!({"deviceClassName": "gpu.nvidia.com", "count": 2}),
            "gpu.nvidia.com.deviceclass.resource.k8s.io/devices=2",
        ),
        (
            json!({"deviceClassName": "gpu.nvidia.com", "allocationMode": "All"}),
            "gpu.nvidia.com.deviceclass.resource.k8s.io/devices=32",
        ),
        (
            json!({"deviceClassName": "vfio.gpu.nvidia.com"}),
            "vfio.gpu.nvidia.com.deviceclass.resource.k8s.io/devices=1",
        ),
    ] {
        let answer = create("more", exactly);
        assert!(answer.contains("exceeded quota: gpus") && answer.contains(charge), "{answer}");
    }
    // A class without a key has no limit.
    assert_has(create("other", json!({"deviceClassName": "1g.10gb.mig.nvidia.com", "count": 30})), "created");
}
