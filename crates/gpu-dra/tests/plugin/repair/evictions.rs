//! Which pods the plugin asks the controller to evict. The cluster tests have the controller's part.

use serde_json::{Value, json};
use testkit::{Host, result, wait_for};

use crate::host_with;

const EVICT: &str = "--repair=evict";

#[track_caller]
fn wait_for_request(host: &Host, pods: &[&str]) {
    let listed = || {
        let request = host.node()["metadata"]["annotations"]["gpu.nvidia.com/evict"].take();
        let request: Value = serde_json::from_str(request.as_str().unwrap_or(r#"{"pods": []}"#)).unwrap();
        Vec::from_iter(crate::each(&request["pods"], "name").into_iter().map(String::from))
    };
    wait_for("the request", listed, |listed| listed == pods);
}

#[test]
fn only_the_pods_that_hold_the_faulty_gpu_are_listed() {
    let host = host_with("h100", 3);
    let (_plugin, kubelet) = host.start(&[EVICT]);
    let mut diagnosing = result("gpu", "gpu-2");
    diagnosing["tolerations"] = json!([{"key": "gpu.nvidia.com/xid", "operator": "Exists"}]);
    let claims = [
        host.claim("hurt", &["gpu-0"]),
        host.claim("spared", &["gpu-1"]),
        host.claim_with("tolerant", json!({"results": [diagnosing]})),
        crate::admin_claim(&host, "admin", "gpu-0"),
    ];
    let [hurt, _others @ ..] =
        claims.each_ref().map(|claim| (host.run_pod(claim), kubelet.prepare(claim).unwrap()));
    host.sim().xid(2, 119).unwrap();
    host.wait_for_event("gpu-2 is not yet reset");
    host.sim().xid(0, 119).unwrap();
    wait_for_request(&host, &["hurt-pod"]);

    drop(hurt);
    kubelet.unprepare(&claims[0]).unwrap();
    wait_for_request(&host, &[]);
    host.wait_for_event("gpu-0 has recovered");
}

#[test]
fn no_pod_is_listed_when_many_gpus_fail_at_once_even_after_a_restart_and_some_repairs() {
    let host = host_with("h100", 3);
    let (plugin, kubelet) = host.start(&[EVICT]);
    host.wait_for_devices(&["gpu-0", "gpu-1", "gpu-2"]);
    let claim = host.claim("a", &["gpu-0"]);
    let _pod = (host.run_pod(&claim), kubelet.prepare(&claim).unwrap());
    (0..3).for_each(|gpu| host.sim().xid(gpu, 119).unwrap());
    let warning = "no pod is evicted for gpu-0: more than 2 of this node's GPUs have failed at once";
    host.wait_for_event(warning);
    (1..3).for_each(|gpu| host.wait_for_event(&format!("gpu-{gpu} has recovered")));

    plugin.terminate();
    let (plugin, _) = host.start(&[EVICT]);
    plugin.wait_for_log(warning);
    wait_for_request(&host, &[]);
}

#[test]
fn a_partitions_fault_evicts_nothing_and_a_gpu_that_must_be_replaced_loses_its_pods() {
    let host = host_with("h100", 2);
    host.sim().partition(0, "1g.10gb@0").unwrap();
    let (_plugin, kubelet) = host.start(&[EVICT]);
    let claims = [host.claim("partition", &[&crate::mig::small(0)]), host.claim("whole", &["gpu-1"])];
    let _pods = claims.each_ref().map(|claim| (host.run_pod(claim), kubelet.prepare(claim).unwrap()));
    host.sim().xid_in(0, Some(7), 48).unwrap();
    host.wait_for_event("gpu-0 is not yet reset");
    host.sim().remap(1, true).and_then(|()| host.sim().xid(1, 64)).unwrap();
    wait_for_request(&host, &["whole-pod"]);
}
