//! Shares whose limits MPS applies.

use testkit::{assert_has, complaint_of};

use super::daemon::{Client, MpsPod};
use super::*;
use crate::host_with;
use crate::mig::{partitions, small};

const ACROSS: &str = "--mps-share-across-namespaces";
const BY_MEMORY: [&str; 4] = [MPS, ACROSS, "--consumable-shares=memory", "--mps-for-shares=multi-user"];

/// The client's thread percentage and memory limit.
fn limits_of(client: &Client) -> String {
    let values = client.variables().into_iter().skip(1).map(|variable| variable.split_once('=').unwrap().1);
    Vec::from_iter(values).join(" ")
}

#[test]
fn namespaces_have_one_daemon_with_limits_from_their_shares_and_admin_access_disturbs_nothing() {
    let host = host_with("l4", 1);
    let (_pod, (_plugin, kubelet)) = (MpsPod::start(&host), host.start(&BY_MEMORY));
    let part = |name, memory, configs: &[Value]| {
        share_claim(&host, name, "gpu-0", json!({"memory": memory}), configs)
    };
    let first = part("a", "11517Mi", &[]);
    let client = Client::of(&host, &kubelet.prepare(&first).unwrap());
    let expected =
        ["PIPE_DIRECTORY=/tmp/nvidia-mps", "ACTIVE_THREAD_PERCENTAGE=50", "PINNED_DEVICE_MEM_LIMIT=0=11517M"];
    assert_eq!(client.variables(), expected);
    let daemon = client.daemon();

    // A config lowers a share's limits, and never raises them.
    let own = json!({"defaultActiveThreadPercentage": 5, "defaultPinnedDeviceMemoryLimit": "8Gi"});
    let second = part("b", "4Gi", &[mps("GpuConfig", own)]);
    let other = Client::of(&host, &kubelet.prepare(&second).unwrap());
    assert_eq!(limits_of(&other), "5 0=4096M");
    assert!(other.is_multi_user());

    let watcher = with(result("gpu", "gpu-0"), "adminAccess", true.into());
    let admin = host.claim_with("admin", json!({"results": [watcher], "config": [time_slicing("Long")]}));
    assert_eq!(Client::of(&host, &kubelet.prepare(&admin).unwrap()).variables(), NOTHING);
    for leaving in [&admin, &first] {
        assert_eq!(settings(&host, 0), EXCLUSIVE);
        kubelet.unprepare(leaving).unwrap();
        assert_eq!((other.daemon(), other.limits(0).unwrap().as_str()), (daemon, "100.0"));
    }
    assert_eq!(settings(&host, 0), EXCLUSIVE);
    finish(&host, &kubelet, &[&second], &[UNTOUCHED]);
}

#[test]
fn counted_shares_divide_threads_and_memory_and_all_of_them_need_no_daemon() {
    let host = host_with("h100", 2);
    let _pod = MpsPod::start(&host);
    let (_plugin, kubelet) =
        host.start(&[MPS_ON_DEMAND, ACROSS, "--consumable-shares=4", "--mps-for-shares=single-user"]);
    let cases = [
        ("a", small(0), json!({"shares": "1", "memory": "0"}), "25 0=2496M"),
        ("b", small(0), json!({"shares": "2", "memory": "1Gi"}), "50 0=1024M"),
        ("c", "gpu-1".into(), json!({"shares": "4", "memory": "0"}), ""),
    ];
    let claims = cases.map(|(name, device, consumed, expected)| {
        let claim = share_claim(&host, name, &device, consumed, &[]);
        assert_eq!(limits_of(&Client::of(&host, &kubelet.prepare(&claim).unwrap())), expected);
        claim
    });
    assert_eq!((names_in(host.state("mps-daemons/run")).len(), settings(&host, 1)), (1, UNTOUCHED));
    finish(&host, &kubelet, &claims.each_ref(), &[UNTOUCHED; 2]);
    assert_eq!(partitions(&host, 0), NOTHING);
}

#[test]
fn one_claims_two_shares_of_a_gpu_have_their_own_limits_and_do_not_restart_the_daemon() {
    let host = host_with("l4", 1);
    let (_pod, (_plugin, kubelet)) = (MpsPod::start(&host), host.start(&BY_MEMORY));
    let first = share_claim(&host, "first", "gpu-0", json!({"memory": "1Gi"}), &[]);
    let client = Client::of(&host, &kubelet.prepare(&first).unwrap());
    let daemon = client.daemon();

    let part = |id: &str, memory| with(share(id, "gpu-0", json!({"memory": memory})), "request", id.into());
    let both = host.claim_with("both", json!({"results": [part("a", "2Gi"), part("b", "8Gi")]}));
    let devices = kubelet.prepare(&both).unwrap();
    let limits = devices.chunks(1).map(|device| limits_of(&Client::of(&host, device)));
    assert_eq!(Vec::from_iter(limits), ["9 0=2048M", "36 0=8192M"]);
    assert_eq!(client.daemon(), daemon);
    finish(&host, &kubelet, &[&first, &both], &[UNTOUCHED]);
}

#[test]
fn what_one_daemon_cannot_serve_is_refused() {
    let host = host_with("l4", 2);
    let (_pod, (_plugin, kubelet)) = (MpsPod::start(&host), host.start(&BY_MEMORY[..2]));
    let (memory, config) = (json!({"memory": "1Gi"}), [mps("GpuConfig", json!({}))]);
    let results = [share("a", "gpu-0", memory.clone()), share("b", "gpu-1", memory.clone())];
    let spread = host.claim_with("spread", json!({"results": results, "config": config}));
    assert_has(kubelet.prepare(&spread).unwrap_err(), "a container can use only one daemon");

    let first = share_claim(&host, "first", "gpu-0", memory.clone(), &config);
    kubelet.prepare(&first).unwrap();
    for configs in [&[][..], &[mps("GpuConfig", json!({"multiUser": true}))]] {
        let other = share_claim(&host, "other", "gpu-0", memory.clone(), configs);
        assert_has(kubelet.prepare(&other).unwrap_err(), "whose share has another sharing config");
    }
    finish(&host, &kubelet, &[&first], &[UNTOUCHED; 2]);
    assert_has(complaint_of(host.command().arg("plugin").args(&BY_MEMORY[1..])), "needs the feature gate");
}

#[test]
fn two_namespaces_meet_on_a_daemon_only_with_the_administrators_consent() {
    let host = host_with("l4", 1);
    let (_pod, (plugin, kubelet)) = (MpsPod::start(&host), host.start(&[MPS, "--consumable-shares=4"]));
    let share = |namespace, name| {
        share_claim_in(
            &host,
            namespace,
            name,
            "gpu-0",
            json!({"shares": "1"}),
            &[mps("GpuConfig", json!({}))],
        )
    };
    let (ours, colleague, stranger) = (share("a", "ours"), share("a", "colleague"), share("b", "stranger"));
    kubelet.prepare(&ours).and_then(|_| kubelet.prepare(&colleague)).unwrap();
    assert_has(kubelet.prepare(&stranger).unwrap_err(), "mps.shareAcrossNamespaces");

    drop(plugin);
    let (_plugin, kubelet) = host.start(&[MPS, "--consumable-shares=4", ACROSS]);
    kubelet.prepare(&stranger).unwrap();
    finish(&host, &kubelet, &[&ours, &colleague, &stranger], &[UNTOUCHED]);
}
