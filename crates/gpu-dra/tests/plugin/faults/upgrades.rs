//! What one release stores, and another reads.

use std::fs;

use serde_json::{Value, json};
use testkit::{Host, assert_has, names_in, wait_until};

use crate::mig::{ON_DEMAND, partitions};
use crate::sharing::MpsPod;
use crate::{each, host_with};

/// A node with the hardware that the samples in `tests/records` were written on.
fn host_of_the_samples() -> Host {
    let host = host_with("h100", 2);
    let sim = host.sim();
    sim.update(|state| {
        state.boot_id = "sample-boot".into();
        (0..)
            .zip(&mut state.gpus)
            .for_each(|(n, gpu)| gpu.uuid = format!("GPU-00000000-0000-0000-0000-00000000000{n}"));
    })
    .and_then(|()| sim.partition(1, "1g.10gb@6"))
    .unwrap();
    host
}

#[test]
fn each_committed_sample_still_holds_its_devices_gives_its_spec_and_is_undone() {
    let samples = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/records");
    assert_eq!(names_in(samples), ["format-1-sealed.json", "format-1.json", "format-2.json"]);
    for sample in names_in(samples) {
        let host = host_of_the_samples();
        // This sample's claim also has a time slice and an MPS daemon.
        let shares = sample == "format-2.json";
        let instance = &host.sim().state().unwrap().gpus[1].mig.instances;
        assert_eq!(instance.keys().collect::<Vec<_>>(), [&13]);
        let claim = host.claim("a", &["gpu-0", "gpu-1-mig-1g10gb-19-6"]);
        testkit::write(host.state("claims/uid-a.json"), fs::read(format!("{samples}/{sample}")).unwrap());
        (0..2).for_each(|gpu| testkit::write(host.state("holders").join(host.uuid(gpu)).join("uid-a"), ""));

        let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
        wait_until("the claim's spec", || host.specs().len() == 2);
        assert_has(kubelet.prepare(&host.claim("rival", &["gpu-0"])).unwrap_err(), "held by claim default/a");
        let _mps = shares.then(|| MpsPod::start(&host));
        let edits = host.edits(&kubelet.prepare(&claim).unwrap()).unwrap();
        let time_slice = || host.sim().settings(0).unwrap().time_slice;
        let has_pipe = each(&edits["mounts"], "containerPath").iter().any(|path| path.ends_with("/pipe"));
        assert_eq!((time_slice(), has_pipe), if shares { (3, true) } else { (0, false) });
        assert!(each(&edits["deviceNodes"], "path").contains(&"/dev/nvidia-caps/nvidia-cap256"), "{sample}");
        kubelet.unprepare(&claim).unwrap();
        assert_eq!((time_slice(), names_in(host.state("mps-daemons/run")).len()), (0, 0));
        assert_eq!(
            (partitions(&host, 1).len(), host.claim_files().len(), names_in(host.state("damaged")).len()),
            (0, 0, 0)
        );
    }
}

#[test]
fn a_later_releases_fields_survive_a_rollback_that_rewrites_the_record() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    let (claim, path) = (host.claim("a", &["gpu-0"]), host.state("claims/uid-a.json"));
    let devices = kubelet.prepare(&claim).unwrap();
    let stored = || serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap();
    let mut later = stored();
    (later["added"], later["devices"][0]["added"]) = (json!({"a": [1]}), json!(true));
    fs::write(&path, later.to_string()).unwrap();

    let _pod = host.run_pod(&claim);
    assert_eq!(kubelet.prepare(&claim).unwrap(), devices);
    assert_eq!((&stored()["added"], &stored()["devices"][0]["added"]), (&later["added"], &json!(true)));
    assert_ne!(stored()["pods"], later["pods"]);
}
