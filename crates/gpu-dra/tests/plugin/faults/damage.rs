//! Damaged records, and what kills leave on disk.

use std::fs;

use testkit::{assert_has, wait_until};

use crate::mig::{ON_DEMAND, mig_mode, partitions, small};
use crate::{NOTHING, host_with};

#[test]
fn a_damaged_record_is_set_aside_with_an_event_and_its_claim_loses_nothing() {
    let damages: [fn(String) -> String; 3] = [
        |_| String::new(),
        |text| text[..text.len() / 2].into(),
        |text| text.replace("\"start\":0", "\"start\":1"),
    ];
    for damage in damages {
        let host = host_with("h100", 1);
        let (plugin, kubelet) = host.start(&[ON_DEMAND]);
        let claim = host.claim("a", &[&small(0)]);
        let devices = kubelet.prepare(&claim).unwrap();
        let (edits, path) = (host.edits(&devices), host.state("claims/uid-a.json"));
        let damaged = damage(fs::read_to_string(&path).unwrap());
        fs::write(&path, &damaged).unwrap();
        assert_has(
            kubelet.prepare(&host.claim("rival", &[&small(0)])).unwrap_err(),
            "held by claim default/a",
        );

        drop(plugin);
        fs::remove_dir_all(host.path("cdi")).unwrap();
        let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
        wait_until("the specs", || host.edits(&devices) == edits);
        assert_eq!(fs::read_to_string(host.state("damaged/uid-a.json")).unwrap(), damaged);
        host.wait_for_event("the record of claim default/a (UID uid-a): it is damaged");
        kubelet.prepare(&host.claim("neighbour", &[&small(1)])).unwrap();

        kubelet.unprepare(&claim).unwrap();
        assert_eq!(partitions(&host, 0), ["1g.10gb@1"]);
    }
}

#[test]
fn with_its_copy_damaged_too_a_claim_keeps_its_whole_gpu_and_harms_no_other() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    let claim = host.claim("a", &["gpu-0"]);
    let devices = kubelet.prepare(&claim).unwrap();
    let damage = || {
        for file in [host.state("claims/uid-a.json"), host.state("holders").join(host.uuid(0)).join("uid-a")]
        {
            fs::write(file, "{\"vers").unwrap();
        }
    };

    damage();
    assert_has(
        kubelet.prepare(&host.claim("rival", &["gpu-0"])).unwrap_err(),
        "held by claim with UID uid-a",
    );
    let other = host.claim("other", &["gpu-1"]);
    kubelet.prepare(&other).and_then(|_| kubelet.unprepare(&other)).unwrap();
    assert!(host.edits(&devices).is_some());
    assert_eq!(kubelet.prepare(&claim).unwrap(), devices);
    host.wait_for_event("it has no copy, so all of its GPUs count as held");

    damage();
    kubelet.unprepare(&claim).unwrap();
    assert_eq!(host.claim_files(), NOTHING);
}

#[test]
fn a_damaged_list_of_faults_stops_nothing() {
    let host = host_with("h100", 1);
    testkit::write(host.state("faults.json"), "{\"fau");
    let _running = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    host.wait_for_event("faults.json is unreadable");
}

#[test]
fn what_kills_have_left_is_swept_and_a_mig_mode_of_ours_is_switched_back() {
    let host = host_with("h100", 1);
    for leftover in ["claims/uid-a.new", "ended/uid-c", &format!("mig/{}", host.uuid(0))] {
        testkit::write(host.state(leftover), "");
    }
    host.sim().partition(0, "").unwrap();
    let _running = host.start(&[ON_DEMAND]);
    wait_until("the sweep", || host.claim_files().is_empty() && mig_mode(&host, 0) == (false, false));
}
