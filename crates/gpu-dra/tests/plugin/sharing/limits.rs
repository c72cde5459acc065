//! What a container is told of its share, and what happens when it uses more.

use gpu_sim::Hardware;
use serde_json::json;
use testkit::{Host, assert_has, wait_for};

use super::{share, share_claim};
use crate::mig::small;
use crate::{METRICS, NOTHING, PROGRAM, TENANT_LABELS, host_with, run_on_gpu};

const BY_MEMORY: &str = "--consumable-shares=memory";

#[test]
fn a_container_is_told_its_claims_whole_share_and_nothing_if_it_has_the_device_alone() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[BY_MEMORY]);
    let part = |id, device, memory| share(id, device, json!({"memory": memory}));
    let results = [part("a", "gpu-0", "8Gi"), part("b", "gpu-0", "12Gi"), part("c", "gpu-1", "81559Mi")];
    let edits =
        host.edits(&kubelet.prepare(&host.claim_with("a", json!({"results": results}))).unwrap()).unwrap();
    let mut told = Vec::from_iter(
        edits["env"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|variable| variable.as_str()?.strip_prefix("GPU_DRA_SHARE_")),
    );
    told.sort_unstable();
    told.dedup();
    assert_eq!(told, ["MEMORY_MIB_GPU_0=20480", "PERCENT_GPU_0=27"]);
    assert!(!edits["hooks"].to_string().contains("limit-memory"), "hard limits are opt-in");
}

#[test]
fn a_claim_that_exceeds_its_share_gets_an_event_on_its_pod_and_a_metric() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[BY_MEMORY, METRICS, TENANT_LABELS]);
    let _pods = [("greedy", 3000), ("modest", 2048)].map(|(name, mib)| {
        let claim =
            host.claim_with(name, json!({"results": [share(name, "gpu-0", json!({"memory": "2Gi"}))]}));
        let pod = host.run_pod(&claim);
        kubelet.prepare(&claim).unwrap();
        run_on_gpu(&host, 0, None, &pod, mib);
        pod
    });
    let told = wait_for("the Event", || host.api.events_about("greedy-pod"), |events| !events.is_empty());
    assert_has(
        &told[0],
        "GpuShareExceeded: claim greedy uses 3000 MiB of the memory of gpu-0, and its share is 2048 MiB",
    );
    for (claim, bytes) in [("greedy", 952 << 20), ("modest", 0)] {
        let labels = format!(r#"device="gpu-0",uuid="{}",namespace="default",claim="{claim}""#, host.uuid(0));
        plugin.wait_for_metric(&format!("nvidia_dra_claim_memory_over_share_bytes{{{labels}}} {bytes}.0"));
    }
    assert_eq!(host.api.events_about("modest-pod"), NOTHING);
}

#[test]
fn a_hard_limit_that_the_driver_cannot_give_keeps_the_pod_from_starting() {
    for (driver, device, cause) in [
        ("580.95.05", "gpu-0", "need NVIDIA driver 615"),
        ("615.10.01", &small(0).replace("gpu-0", "gpu-1"), "none for a MIG partition"),
    ] {
        let host = Host::bare(PROGRAM);
        host.install(&Hardware {
            driver_version: driver.parse().unwrap(),
            ..Hardware::new("h100", 2).unwrap()
        })
        .partition(1, "1g.10gb@0")
        .unwrap();
        let (_plugin, kubelet) = host.start(&[BY_MEMORY, "--hard-memory-limits"]);
        assert_has(
            kubelet.prepare(&share_claim(&host, "a", device, json!({"memory": "1Gi"}), &[])).unwrap_err(),
            cause,
        );
        kubelet.prepare(&share_claim(&host, "whole", "gpu-0", json!({"memory": "81559Mi"}), &[])).unwrap();
    }
}
