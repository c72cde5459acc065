//! Cancellation, kills, reboots and a second plugin pod.

use std::fs;
use std::time::Duration;

use testkit::{Availability, Host, assert_has, wait_until};

use crate::{NOTHING, host_with};

fn wait_for_read_of(host: &Host, claim: &str) {
    wait_until("the claim's read", || {
        host.api.requests().iter().any(|r| r.ends_with(&format!("resourceclaims/{claim}")))
    });
}

#[test]
fn a_cancelled_prepare_does_not_outlive_the_unprepare_that_follows() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&["--kube-api-timeout=40"]);
    let claim = host.claim("a", &["gpu-0"]);
    host.api.set(Availability::Stalled);
    assert_eq!(kubelet.prepare_all(std::slice::from_ref(&claim), Duration::from_millis(500)), None);
    kubelet.unprepare(&claim).unwrap();

    host.api.set(Availability::Up);
    let next = host.claim("next", &["gpu-0"]);
    kubelet.prepare(&next).and_then(|_| kubelet.unprepare(&next)).unwrap();
    assert_eq!(host.claim_files(), NOTHING);
}

#[test]
fn cancellation_at_any_moment_leaves_a_whole_claim_or_none() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    let claim = host.claim("a", &["gpu-0", "gpu-1"]);
    let devices = kubelet.prepare(&claim).unwrap();
    for step in 0..40 {
        kubelet.unprepare(&claim).unwrap();
        assert_eq!(host.claim_files(), NOTHING);
        kubelet.prepare_all(std::slice::from_ref(&claim), Duration::from_micros(step * 250));
        wait_until("all or nothing", || host.claim_files().is_empty() || host.edits(&devices).is_some());
        // A call that is still on its way would otherwise arrive after the next unprepare.
        assert_eq!(kubelet.prepare(&claim).unwrap(), devices);
    }
}

#[test]
fn an_unprepare_at_the_other_pod_cancels_a_prepare_that_is_waiting() {
    let host = host_with("h100", 1);
    let [(_old, old), (_new, new)] = [(); 2].map(|()| host.start(&["--kube-api-timeout=40"]));
    let claim = host.claim("a", &["gpu-0"]);
    host.api.set(Availability::Stalled);
    std::thread::scope(|scope| {
        let prepare = scope.spawn(|| old.prepare(&claim));
        wait_for_read_of(&host, "a");
        new.unprepare(&claim).unwrap();
        assert_has(prepare.join().unwrap().unwrap_err(), "unprepared meanwhile");
    });
    assert_eq!(host.claim_files(), NOTHING);
}

#[test]
fn two_pods_racing_for_the_same_gpus_give_them_to_one_claim() {
    let host = host_with("h100", 2);
    let pods = [host.start(&[]), host.start(&[])];
    let orders = [["gpu-0", "gpu-1"], ["gpu-1", "gpu-0"]];
    let claims: Vec<_> = (0..6).map(|n| host.claim(&format!("c{n}"), &orders[n / 3])).collect();
    for _ in 0..20 {
        let winners = std::thread::scope(|scope| {
            let race = claims
                .iter()
                .zip(pods.iter().cycle())
                .map(|(claim, pod)| scope.spawn(|| pod.1.prepare(claim)));
            race.collect::<Vec<_>>().into_iter().filter_map(|runner| runner.join().unwrap().ok()).count()
        });
        assert_eq!(winners, 1);
        claims.iter().for_each(|claim| pods[0].1.unprepare(claim).unwrap());
        assert_eq!(host.claim_files(), NOTHING);
    }
}

#[test]
fn only_one_pod_publishes_and_the_other_takes_over() {
    let host = host_with("h100", 1);
    let (old, _) = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    let (new, kubelet) = host.start(&[]);
    kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    assert!(!new.log().contains("now publishes"));

    drop(old);
    host.api.wipe_slices();
    host.wait_for_devices(&["gpu-0"]);
}

#[test]
fn what_a_kill_leaves_at_each_step_is_finished_or_cleared() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    let claim = host.claim("a", &["gpu-0"]);
    let devices = kubelet.prepare(&claim).unwrap();
    let record = host.state("claims/uid-a.json");
    let written_last_first = [
        host.path("cdi/k8s.gpu.nvidia.com-claim_uid-a.json"),
        host.state("holders").join(host.uuid(0)).join("uid-a"),
        record.clone(),
    ];

    for steps_not_done in 1..=3 {
        let rewind = || {
            kubelet.prepare(&claim).unwrap();
            written_last_first[..steps_not_done].iter().for_each(|file| fs::remove_file(file).unwrap());
            if !record.exists() {
                fs::write(record.with_extension("new"), "{").unwrap();
            }
        };
        rewind();
        assert!(host.edits(&kubelet.prepare(&claim).unwrap()).is_some() && host.edits(&devices).is_some());
        assert_has(kubelet.prepare(&host.claim("rival", &["gpu-0"])).unwrap_err(), "held");
        rewind();
        kubelet.unprepare(&claim).unwrap();
        assert_eq!(host.claim_files(), NOTHING);
    }
}

#[test]
fn after_a_reboot_prepare_gives_the_same_ids_and_the_same_card() {
    let host = host_with("h100", 2);
    let (plugin, kubelet) = host.start(&[]);
    let claim = host.claim("a", &["gpu-0"]);
    let devices = kubelet.prepare(&claim).unwrap();

    drop(plugin);
    fs::remove_dir_all(host.path("cdi")).unwrap();
    host.sim().reboot().unwrap();
    host.sim().update(|state| (state.gpus[0].minor, state.gpus[1].minor) = (1, 0)).unwrap();
    let (_plugin, kubelet) = host.start(&[]);

    assert_eq!(kubelet.prepare(&claim).unwrap(), devices);
    assert!(crate::each(&host.edits(&devices).unwrap()["deviceNodes"], "path").contains(&"/dev/nvidia1"));
    assert_has(kubelet.prepare(&host.claim("rival", &["gpu-1"])).unwrap_err(), "held by claim default/a");

    // The scheduler would take the GPU's new name for a free device, so the GPU is withdrawn until the claim ends.
    host.wait_for_devices(&["gpu-0"]);
    kubelet.unprepare(&claim).unwrap();
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
}
