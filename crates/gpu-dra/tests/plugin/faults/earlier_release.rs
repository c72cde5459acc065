//! An upgrade from the last release's own binary, which `EARLIER_RELEASE` names, and a rollback to it.

use gpu_sim::Hardware;
use serde_json::{Value, json};
use testkit::{Availability, Device, Host, names_in, result, wait_for};

use super::wait_for_taints;
use crate::mig::{partitions, wait_for_count};
use crate::sharing::{MpsPod, claim, mps, settings, share_claim_in, time_slicing};
use crate::{NOTHING, PROGRAM, admin_claim};

fn earlier_host(profile: &str, gpus: u32) -> (Host, String) {
    let earlier = std::env::var("EARLIER_RELEASE").unwrap();
    let host = Host::bare(&earlier);
    host.install(&Hardware::new(profile, gpus).unwrap());
    (host, earlier)
}

/// Each release mounts the driver in its own way, and the last release tells no container its share.
fn own_edits(host: &Host, devices: &[Device]) -> [Value; 2] {
    let mut edits = host.edits(devices).unwrap();
    edits["env"].as_array_mut().unwrap().retain(|variable| !variable.to_string().contains("GPU_DRA_SHARE_"));
    ["deviceNodes", "env"].map(|list| edits[list].clone())
}

#[test]
#[ignore = "needs the last release: run hack/test"]
fn claims_of_each_kind_live_through_a_rollout_and_a_rollback() {
    let (mut host, earlier) = earlier_host("gb200", 6);
    let flags = ["--feature-gates=DynamicMIG=true,MPSSupport=true", "--consumable-shares=4"];
    let smallest = host.sim().state().unwrap().gpus[0].profile.shapes[0].name;
    host.sim().partition(1, &format!("{smallest}@0")).unwrap();
    let partition = |gpu, start| format!("gpu-{gpu}-mig-{}-19-{start}", smallest.replace('.', ""));
    let pool = "00000000-0000-0000-0000-000000000001.1";
    let channel =
        json!({"request": "c", "driver": "gpu.nvidia.com", "pool": pool, "device": "imex-channel-3"});
    let mut claims = vec![
        host.claim("existing", &[&partition(1, 0)]),
        host.claim_with("whole", json!({"results": [result("gpu", "gpu-2"), channel]})),
        admin_claim(&host, "admin", "gpu-2"),
        claim(&host, "sliced", "gpu-3", time_slicing("Long")),
        claim(&host, "mps", "gpu-4", mps("GpuConfig", json!({"defaultActiveThreadPercentage": 50}))),
    ];
    let (_mps, mut running, mut held) = (MpsPod::start(&host), None, Vec::new());
    for (turn, program) in (0..).zip([&earlier, PROGRAM, &earlier, PROGRAM]) {
        host.switch_to(program);
        let (plugin, kubelet) = host.start(&flags);
        claims.push(host.claim(&format!("made-{turn}"), &[&partition(0, turn)]));
        claims.push(share_claim_in(
            &host,
            "team",
            &format!("share-{turn}"),
            "gpu-5",
            json!({"shares": "1"}),
            &[],
        ));
        for claim in claims.drain(..) {
            let devices = kubelet.prepare(&claim).unwrap();
            held.push((own_edits(&host, &devices), claim, devices));
        }
        running.replace((plugin, kubelet.clone())).into_iter().for_each(|(old, _)| old.terminate());
        for (edits, claim, devices) in &held {
            assert_eq!((&kubelet.prepare(claim).unwrap(), &own_edits(&host, devices)), (devices, edits));
        }
        assert_eq!(
            [3, 4].map(|gpu| settings(&host, gpu)),
            [("Long", "Default"), ("Default", "Exclusive_Process")]
        );
    }
    let (_plugin, kubelet) = running.unwrap();
    held.iter().for_each(|(_, claim, _)| kubelet.unprepare(claim).unwrap());
    assert_eq!([0, 1].map(|gpu| partitions(&host, gpu).len()), [0, 1]);
    assert_eq!([3, 4].map(|gpu| settings(&host, gpu)), [("Default", "Default"); 2]);
    let left =
        [host.claim_files(), names_in(host.state("damaged")), names_in(host.state("mps-daemons/wishes"))];
    assert_eq!(left.concat(), NOTHING);
}

#[test]
#[ignore = "needs the last release: run hack/test"]
fn its_faults_and_annotations_open_whole() {
    let (mut host, _) = earlier_host("h100", 4);
    let exclude =
        |repaired| json!({"gpu.nvidia.com/exclude": host.uuid(3), "gpu.nvidia.com/repaired": repaired});
    host.annotate(exclude("gpu-0@1"));
    let (plugin, _) = host.start(&[]);
    wait_for_count(&host, 3);
    host.sim().xid(0, 48).and_then(|()| host.sim().xid(1, 95)).unwrap();
    wait_for_taints(&host, &["gpu-0 xid=48", "gpu-1 xid=95"]);
    host.sim().repair().and_then(|()| host.sim().lose(2)).unwrap();
    host.annotate(exclude("gpu-0@1 gpu-1@2"));
    wait_for_taints(&host, &["gpu-0 xid=48", "gpu-2 gpu-lost"]);
    let taint = host.devices().unwrap()[0]["taints"].take();
    plugin.terminate();

    // Only its files can tell of the exclusion now, and of which repair came before the fault.
    host.api.set(Availability::Down);
    host.switch_to(PROGRAM);
    let (_plugin, kubelet) = host.start(&[]);
    wait_for("the report", || kubelet.health("v1"), |health| health.keys().eq(["gpu-0", "gpu-1"]));
    host.api.wipe_slices();
    host.api.set(Availability::Up);
    let devices = host.wait_for_devices(&["gpu-0", "gpu-1"]);
    assert_eq!([&devices[0]["taints"], &devices[1]["taints"]], [&taint, &Value::Null]);
    host.sim().repair().unwrap();
    host.wait_for_event("gpu-2 has recovered from this: the GPU is lost");
    wait_for_taints(&host, &["gpu-0 xid=48"]);
}

#[test]
#[ignore = "needs the last release: run hack/test"]
fn after_a_rollback_it_still_sees_every_fault() {
    let (mut host, earlier) = earlier_host("h100", 5);
    host.switch_to(PROGRAM);
    let (plugin, _) = host.start(&[]);
    wait_for_count(&host, 5);
    for (gpu, code) in [(0, 48), (1, 143), (2, 149), (2, 154), (3, 154)] {
        host.sim().xid(gpu, code).unwrap();
    }
    wait_for_taints(&host, &["gpu-0 xid=48", "gpu-1 xid=143", "gpu-2 xid=149", "gpu-3 xid=154"]);
    plugin.terminate();

    host.switch_to(earlier);
    host.api.wipe_slices();
    let _running = host.start(&[]);
    wait_for_count(&host, 5);
    // Once it has seen this one, it has had its chance to lift the others.
    host.sim().xid(4, 74).unwrap();
    wait_for_taints(
        &host,
        &["gpu-0 xid=48", "gpu-1 xid=120", "gpu-2 xid=120", "gpu-3 xid=120", "gpu-4 xid=74"],
    );
}
