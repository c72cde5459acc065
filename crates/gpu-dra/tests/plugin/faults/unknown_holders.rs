//! Nothing that claims share is undone while one of their records can't be read.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use testkit::{Host, names_in, wait_until};

use crate::host_with;
use crate::mig::{partitions, small};
use crate::sharing::{MpsPod, mps, settings, share_claim_in, time_slicing};

/// Each makes a record unreadable: an I/O error, and a later release's format.
const DAMAGES: [fn(&Path); 2] =
    [|record| testkit::link(record, record), |record| fs::write(record, r#"{"version":99}"#).unwrap()];

/// Two claims share `device`, and one ends while the other's record is unreadable. `shared` must not change.
fn check<T: PartialEq + std::fmt::Debug>(device: &str, configs: &[Value], shared: impl Fn(&Host) -> T) {
    for damage in DAMAGES {
        let host = host_with("h100", 1);
        let flags = ["--feature-gates=MPSSupport=true,DynamicMIG=true", "--consumable-shares=4"];
        let (_mps, (_plugin, kubelet)) = (MpsPod::start(&host), host.start(&flags));
        let before = shared(&host);
        let [a, b] = ["a", "b"]
            .map(|name| share_claim_in(&host, "team", name, device, json!({"shares": "1"}), configs));
        [&a, &b].into_iter().for_each(|claim| drop(kubelet.prepare(claim).unwrap()));
        let (during, record) = (shared(&host), host.state("claims/uid-a.json"));
        assert_ne!(during, before);

        fs::rename(&record, host.path("record")).unwrap();
        damage(&record);
        kubelet.unprepare(&b).unwrap();
        assert_eq!(shared(&host), during);
        host.wait_for_event("the claim with UID uid-a may share it");

        fs::rename(host.path("record"), &record).unwrap();
        wait_until("the release", || !host.state("claims/uid-b.json").exists());
        assert_eq!(shared(&host), during);
        kubelet.unprepare(&a).unwrap();
        assert_eq!(shared(&host), before);
    }
}

#[test]
fn the_time_slice_stays() {
    check("gpu-0", &[time_slicing("Long")], |host| settings(host, 0));
}

#[test]
fn the_mps_daemon_and_the_compute_mode_stay() {
    let daemons = |host: &Host| (names_in(host.state("mps-daemons/wishes")), settings(host, 0));
    check("gpu-0", &[mps("GpuConfig", json!({}))], daemons);
}

#[test]
fn the_partition_stays() {
    check(&small(0), &[], |host| partitions(host, 0));
}
