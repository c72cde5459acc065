//! MPS for a claim that has its devices to itself.

use gpu_sim::Hardware;
use testkit::assert_has;

use super::daemon::{Client, MpsPod};
use super::*;
use crate::mig::{mig_mode, partitions, small};
use crate::{PROGRAM, host_with};

pub fn limits() -> Value {
    json!({"defaultActiveThreadPercentage": 40, "defaultPinnedDeviceMemoryLimit": "2Gi"})
}

#[test]
fn a_gpu_is_served_with_its_limits_and_the_next_tenant_does_not_find_it_exclusive() {
    let host = host_with("h100", 2);
    let _pod = MpsPod::start(&host);
    let (_plugin, kubelet) = host.start(&["--feature-gates=MPSSupport=true,TimeSlicingSettings=false"]);
    let claim = claim(&host, "a", "gpu-1", mps("GpuConfig", limits()));
    let client = Client::of(&host, &kubelet.prepare(&claim).unwrap());

    assert_eq!(client.variables(), ["PIPE_DIRECTORY=/tmp/nvidia-mps"]);
    assert!(client.staged("shm").is_dir() && !client.is_multi_user());
    assert_eq!((client.limits(0).unwrap().as_str(), client.served()), ("40.0 2G", host.uuid(1)));
    assert_eq!([settings(&host, 0), settings(&host, 1)], [UNTOUCHED, EXCLUSIVE]);

    let program = format!("/proc/{}/exe", client.daemon().unwrap());
    finish(&host, &kubelet, &[&claim], &[UNTOUCHED; 2]);
    assert!(std::fs::read_link(program).is_err());
}

#[test]
fn gpus_with_one_config_have_one_daemon_and_each_its_own_limit() {
    let host = host_with("h100", 3);
    let (_pod, (_plugin, kubelet)) = (MpsPod::start(&host), host.start(&[MPS]));
    let mut uuids = [0, 1, 2].map(|gpu| host.uuid(gpu));
    uuids.sort();
    let limits = with(limits(), "defaultPerDevicePinnedMemoryLimit", json!({"0": "3Gi", &uuids[2]: "512Mi"}));
    let results = ["gpu-0", "gpu-1", "gpu-2"].map(|device| result("gpu", device));
    let claim = host.claim_with("a", json!({"results": results, "config": [mps("GpuConfig", limits)]}));
    let client = Client::of(&host, &kubelet.prepare(&claim).unwrap());

    assert_eq!(client.served(), uuids.join(","));
    assert_eq!([0, 1, 2].map(|ordinal| client.limits(ordinal).unwrap()), ["40.0 3G", "40.0 2G", "40.0 512M"]);
    finish(&host, &kubelet, &[&claim], &[UNTOUCHED; 3]);
}

#[test]
fn partitions_are_served_whether_they_exist_or_are_made_and_their_gpus_keep_their_mode() {
    let host = host_with("h100", 2);
    host.sim().partition(1, "3g.40gb@0").unwrap();
    let (_pod, (_plugin, kubelet)) = (MpsPod::start(&host), host.start(&[MPS_ON_DEMAND]));
    for (gpu, device) in [(0, small(0).as_str()), (1, "gpu-1-mig-3g40gb-9-0")] {
        let claim = claim(&host, "a", device, mps("MigDeviceConfig", limits()));
        let client = Client::of(&host, &kubelet.prepare(&claim).unwrap());
        assert_eq!(client.served(), crate::mig::first_uuid(&host, gpu));
        assert_eq!((client.limits(0).unwrap().as_str(), settings(&host, gpu)), ("40.0 2G", UNTOUCHED));
        finish(&host, &kubelet, &[&claim], &[UNTOUCHED; 2]);
    }
    assert_eq!((mig_mode(&host, 0), partitions(&host, 1).len()), ((false, false), 1));
}

#[test]
fn several_users_are_served_where_the_driver_can_and_elsewhere_the_claim_is_told() {
    for (driver, can) in [("580.95.05", true), ("550.163.01", false)] {
        let host = Host::bare(PROGRAM);
        host.install(&Hardware {
            driver_version: driver.parse().unwrap(),
            ..Hardware::new("l4", 1).unwrap()
        });
        let (_pod, (_plugin, kubelet)) = (MpsPod::start(&host), host.start(&[MPS]));
        let claim = claim(&host, "a", "gpu-0", mps("GpuConfig", json!({"multiUser": true})));
        let prepared = kubelet.prepare(&claim);
        if can {
            assert!(Client::of(&host, &prepared.unwrap()).is_multi_user());
        } else {
            assert_has(prepared.unwrap_err(), "this driver has no multi-user MPS");
        }
        finish(&host, &kubelet, &[&claim], &[UNTOUCHED]);
    }
}

#[test]
fn one_daemon_for_several_partitions_needs_driver_570() {
    for (driver, can) in [("570.86.15", true), ("565.57.01", false)] {
        let host = Host::bare(PROGRAM);
        let hardware =
            Hardware { driver_version: driver.parse().unwrap(), ..Hardware::new("h100", 2).unwrap() };
        let sim = host.install(&hardware);
        (0..2).for_each(|gpu| sim.partition(gpu, "7g.80gb").unwrap());
        let (_pod, (_plugin, kubelet)) = (MpsPod::start(&host), host.start(&[MPS]));
        let results = [0, 1].map(|gpu| testkit::result("gpu", &format!("gpu-{gpu}-mig-7g80gb-0-0")));
        let claim =
            host.claim_with("a", json!({"results": results, "config": [mps("MigDeviceConfig", json!({}))]}));
        match kubelet.prepare(&claim) {
            prepared if can => drop(prepared.unwrap()),
            prepared => assert_has(prepared.unwrap_err(), "needs driver 570"),
        }
        finish(&host, &kubelet, &[&claim], &[UNTOUCHED; 2]);
    }
}
