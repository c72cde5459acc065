//! The plugin's half of IMEX. The controller needs a real API server, and is in the end-to-end suite.

use gpu_sim::{Effect, Phase};
use serde_json::{Value, json};
use testkit::{Claim, Host, assert_has, result, wait_for};

use crate::{NOTHING, each, host_with};

const CLIQUE: &str = "00000000-0000-0000-0000-000000000001.1";

fn channel(pool: &str, number: u32) -> Value {
    json!({"request": "channel", "driver": "gpu.nvidia.com", "pool": pool, "device": format!("imex-channel-{number}")})
}

fn claim_of(host: &Host, name: &str, pool: &str, number: u32) -> Claim {
    host.claim_with(name, json!({"results": [channel(pool, number)]}))
}

#[test]
fn a_claim_gets_its_channel_beside_its_gpus_and_no_other_claim_does() {
    let host = host_with("gb200", 2);
    let (_plugin, kubelet) = host.start(&["--nvidia-driver-root=/run/nvidia/driver"]);
    let parameters = json!({"apiVersion": "gpu.nvidia.com/v1alpha1", "kind": "ImexChannelConfig"});
    let config =
        json!([{"source": "FromClaim", "opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}}]);
    let claim = host.claim_with(
        "job",
        json!({"results": [result("gpu", "gpu-1"), channel(CLIQUE, 300)], "config": config}),
    );

    let devices = kubelet.prepare(&claim).unwrap();
    assert_eq!(
        (devices[1].pool.as_str(), &devices[1].cdi_ids[..]),
        (CLIQUE, &["k8s.gpu.nvidia.com/claim=uid-job-imex-channel-300".to_owned()][..])
    );
    let path = "/dev/nvidia-caps-imex-channels/channel300";
    let node = json!({"path": path, "hostPath": format!("/run/nvidia/driver{path}"), "type": "c", "major": 511, "minor": 300, "fileMode": 0o666});
    assert_eq!(host.edits(&devices[1..]).unwrap(), json!({"deviceNodes": [node]}));
    assert!(!each(&host.edits(&devices[..1]).unwrap()["deviceNodes"], "path").contains(&path));
    assert_eq!(kubelet.prepare(&claim).unwrap(), devices);

    assert_has(
        kubelet.prepare(&claim_of(&host, "rival", CLIQUE, 300)).unwrap_err(),
        "is held by claim default/job",
    );
    kubelet.unprepare(&claim).unwrap();
    assert_eq!(host.claim_files(), NOTHING);
}

#[test]
fn prepare_says_what_is_wrong_with_the_fabric_at_that_moment() {
    let host = host_with("gb200", 1);
    let (_plugin, kubelet) = host.start(&["--nvml-timeout=2"]);
    host.wait_for_devices(&["gpu-0"]);
    let claim = claim_of(&host, "job", CLIQUE, 5);
    let refused_with = |cause: &str| assert_has(kubelet.prepare(&claim).unwrap_err(), cause);
    for (phase, clique, cause) in [
        (Phase::Starting, 1, "still starting"),
        (Phase::Broken, 1, "is broken: GPU 0 failed to register"),
        (Phase::Absent, 1, "has no multi-node NVLink fabric"),
        (Phase::Ready, 2, "but this node is now in 00000000-0000-0000-0000-000000000001.2"),
    ] {
        host.sim().update(|state| (state.fabric.phase, state.fabric.clique) = (phase, clique)).unwrap();
        refused_with(cause);
    }
    host.sim().fail("nvmlDeviceGetGpuFabricInfo", Effect::Hang, None).unwrap();
    refused_with("no answer within 2s");

    host.sim().repair().unwrap();
    host.sim().update(|state| state.fabric.clique = 1).unwrap();
    kubelet.prepare(&claim).unwrap();
    for number in [0, 2048] {
        assert_has(
            kubelet.prepare(&claim_of(&host, "edge", CLIQUE, number)).unwrap_err(),
            "not among the 1 to 2047",
        );
    }
}

#[test]
fn the_label_follows_the_fabric_from_a_start_while_it_registers() {
    let host = host_with("gb200", 2);
    host.sim().update(|state| (state.fabric.phase, state.fabric.channels) = (Phase::Starting, 512)).unwrap();
    let (plugin, _) = host.start(&[]);
    host.wait_for_devices(&[]);
    plugin.wait_for_log("the NVLink fabric is still starting");
    assert!(host.labels().is_null());

    host.sim().update(|state| state.fabric.phase = Phase::Ready).unwrap();
    let labels = json!({"nvidia.com/gpu.clique": CLIQUE, "gpu.nvidia.com/imex-channels": "512"});
    wait_for("the labels", || host.labels(), |now| *now == labels);
    let cliques = || {
        Vec::from_iter(host.devices().unwrap().iter().map(|d| d["attributes"]["clique"]["string"].clone()))
    };
    wait_for("the attribute", cliques, |now| now == &[CLIQUE; 2]);
    drop(plugin);

    host.sim().fail("nvmlDeviceGetGpuFabricInfo", Effect::Hang, Some(1)).unwrap();
    let (plugin, _) = host.start(&["--nvml-timeout=2"]);
    wait_for("the labels to go", || host.labels(), |now| *now == json!({}));
    plugin.wait_for_log("the NVLink fabric is broken");
    wait_for("the attribute to go", cliques, |now| now == &[json!(null)]);
    let writes = |kind| {
        host.api.requests().iter().filter(|line| !line.starts_with("GET") && line.contains(kind)).count()
    };
    assert_eq!(writes("/resourceslices"), 3);
    assert!(
        (2..=5).contains(&writes("/nodes/")),
        "the labels twice, and each list of withheld GPUs that has lasted"
    );
}

#[test]
fn the_label_follows_a_move_to_another_clique() {
    let host = host_with("gb200", 1);
    let _running = host.start(&[]);
    let clique = || host.labels()["nvidia.com/gpu.clique"].clone();
    wait_for("the label", clique, |now| now == CLIQUE);
    host.sim().update(|state| state.fabric.clique = 2).unwrap();
    wait_for("the new label", clique, |now| now == "00000000-0000-0000-0000-000000000001.2");
}

#[test]
fn an_h100_whose_fabric_ends_at_the_node_gets_no_label() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    let refusal = kubelet.prepare(&claim_of(&host, "job", CLIQUE, 5)).unwrap_err();
    assert_has(refusal, "has no multi-node NVLink fabric");
    assert!(host.labels().is_null());
}

#[test]
fn a_node_without_a_wider_fabric_or_without_channels_serves_gpus_and_keeps_others_labels() {
    let host = host_with("h100", 1);
    host.sim().update(|state| state.fabric.channels = 0).unwrap();
    let labels = json!({"nvidia.com/gpu.clique": "theirs.1", "nvidia.com/gpu.imex-domain": "rack.7"});
    host.label(labels.clone());
    let (plugin, kubelet) = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    let claim = claim_of(&host, "job", "rack.7", 5);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "driver has no IMEX channels");
    assert!(!plugin.log().contains("fabric"), "{}", plugin.log());

    // The declared domain stands in for the clique.
    host.sim().update(|state| state.fabric.channels = 64).unwrap();
    wait_for("a prepare", || kubelet.prepare(&claim), Result::is_ok).unwrap();
    assert_has(
        kubelet.prepare(&claim_of(&host, "other", "theirs.1", 6)).unwrap_err(),
        "this node is now in rack.7",
    );
    assert_eq!(host.labels(), labels);
}

#[test]
fn a_prepare_that_waits_for_a_held_channel_starts_no_nvml() {
    let host = host_with("gb200", 1);
    let (_plugin, kubelet) = host.start(&["--device-wait-time=1"]);
    kubelet.prepare(&claim_of(&host, "job", CLIQUE, 7)).unwrap();
    // Any new worker would find no fabric, and the error would say so.
    host.sim().fail("nvmlInit", Effect::Unknown, None).unwrap();
    assert_has(
        kubelet.prepare(&claim_of(&host, "next", CLIQUE, 7)).unwrap_err(),
        "is held by claim default/job",
    );
}
