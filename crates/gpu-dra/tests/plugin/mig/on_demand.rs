use gpu_sim::Effect;
use testkit::{assert_has, wait_until};

use super::{ON_DEMAND, mig_mode, names, own_nodes, partitions, small, wait_for_count};
use crate::{NOTHING, admin_claim, host_with};

#[test]
fn a_partition_is_made_at_prepare_and_destroyed_at_unprepare_and_the_slices_never_change() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    wait_for_count(&host, 26);
    let slices = host.api.slices();

    let (first, second) =
        (host.claim("a", &[&small(6)]), host.claim("b", &["gpu-0-mig-4g40gb-5-0", &small(4)]));
    let devices = kubelet.prepare(&first).unwrap();
    let edits = host.edits(&devices).unwrap();
    assert_eq!(
        own_nodes(&edits),
        [
            "/dev/nvidia-caps/nvidia-cap120 510:120",
            "/dev/nvidia-caps/nvidia-cap121 510:121",
            "/dev/nvidia0 195:0"
        ]
    );
    assert_has(
        edits["env"].to_string(),
        format!("_19_6={}", gpu_sim::model::mig::uuid(&host.uuid(0), 13, 0)),
    );
    kubelet.prepare(&second).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(2500));

    host.sim().occupy(0, Some(13)).unwrap();
    assert_eq!(
        kubelet.prepare(&first).unwrap(),
        devices,
        "a repeated prepare must leave a busy partition alone"
    );
    host.sim().repair().unwrap();
    assert_eq!(partitions(&host, 0), ["4g.40gb@0", "1g.10gb@4", "1g.10gb@6"]);

    kubelet.unprepare(&second).unwrap();
    assert_eq!((partitions(&host, 0), mig_mode(&host, 0)), (vec!["1g.10gb@6".into()], (true, true)));
    kubelet.unprepare(&first).unwrap();
    assert_eq!((partitions(&host, 0).len(), mig_mode(&host, 0)), (0, (false, false)));
    assert_eq!(host.claim_files(), NOTHING);
    assert_eq!(host.api.slices(), slices);
}

#[test]
fn overlapping_claims_are_refused_whatever_the_scheduler_did() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    let (part, whole) = (host.claim("part", &["gpu-0-mig-3g40gb-9-4"]), host.claim("whole", &["gpu-0"]));
    kubelet.prepare(&part).unwrap();
    for conflicting_claim in [&host.claim("inside", &[&small(5)]), &whole] {
        assert_has(kubelet.prepare(conflicting_claim).unwrap_err(), "is held by claim default/part");
    }
    kubelet.unprepare(&part).unwrap();
    kubelet.prepare(&whole).unwrap();
    assert_has(kubelet.prepare(&part).unwrap_err(), "is held by claim default/whole");
    assert_eq!(mig_mode(&host, 0), (false, false));
}

#[test]
fn others_partitions_are_published_as_they_are_and_never_destroyed() {
    let host = host_with("h100", 1);
    host.sim().partition(0, "4g.40gb@0 1g.10gb@4:").unwrap();
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    let [me5, me6] = [5, 6].map(|start| format!("gpu-0-mig-1g10gb-me-20-{start}"));
    let expected = ["gpu-0-mig-4g40gb-5-0", &small(5), &small(6), &me5, &me6, "gpu-0-mig-1g20gb-15-6"];
    assert_eq!(names(&wait_for_count(&host, 6)), expected);

    let claim = host.claim("a", &[expected[0], &small(5)]);
    kubelet.prepare(&claim).and_then(|_| kubelet.unprepare(&claim)).unwrap();
    assert_eq!(partitions(&host, 0), ["4g.40gb@0", "1g.10gb@4"]);

    // Nor is a partition ours just because it has the placement that ours had before a reboot.
    let ours = host.claim("b", &[&small(6)]);
    kubelet.prepare(&ours).unwrap();
    host.sim().reboot().unwrap();
    host.sim().partition(0, "1g.10gb@6").unwrap();
    wait_until("the offer of it", || {
        host.devices()
            .is_some_and(|all| all[0]["name"] == small(6) && all[0]["attributes"].get("uuid").is_some())
    });
    assert_has(kubelet.prepare(&ours).unwrap_err(), "which someone else made, is in its place");
    kubelet.unprepare(&ours).unwrap();
    assert_eq!(partitions(&host, 0), ["1g.10gb@6"]);
}

#[test]
fn a_mode_that_needs_a_reset_is_never_switched() {
    let host = host_with("a100", 2);
    host.sim().partition(1, "").unwrap();
    host.sim().update(|state| state.gpus[0].mig.pending = true).unwrap();
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    let devices = wait_for_count(&host, 26);
    assert!(
        names(&devices)[0] == "gpu-0"
            && names(&devices)[1..].iter().all(|name| name.starts_with("gpu-1-mig-"))
    );
    host.wait_for_event("gpu-0 has a MIG mode change pending");

    let claim = host.claim("a", &["gpu-0", "gpu-1-mig-7g40gb-0-0"]);
    kubelet.prepare(&claim).and_then(|_| kubelet.unprepare(&claim)).unwrap();
    assert_eq!([mig_mode(&host, 0), mig_mode(&host, 1)], [(false, true), (true, true)]);
}

#[test]
fn after_a_reboot_the_partition_is_made_again_under_the_same_ids() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[ON_DEMAND]);
    let claim = host.claim("a", &[&small(0)]);
    let devices = kubelet.prepare(&claim).unwrap();
    drop(plugin);
    host.sim().reboot().unwrap();
    std::fs::remove_dir_all(host.path("cdi")).unwrap();

    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    assert_eq!(kubelet.prepare(&claim).unwrap(), devices);
    assert_eq!(
        (partitions(&host, 0), own_nodes(&host.edits(&devices).unwrap()).len()),
        (vec!["1g.10gb@0".into()], 3)
    );
}

#[test]
fn admin_access_changes_no_gpu() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    kubelet.prepare(&admin_claim(&host, "early", &small(0))).unwrap();
    assert_eq!(mig_mode(&host, 0), (false, false));

    kubelet.prepare(&host.claim("owner", &[&small(0)])).unwrap();
    for claim in [admin_claim(&host, "whole", "gpu-0"), admin_claim(&host, "part", &small(0))] {
        kubelet.prepare(&claim).and_then(|_| kubelet.unprepare(&claim)).unwrap();
    }
    assert_eq!(partitions(&host, 0), ["1g.10gb@0"]);
}

#[test]
fn a_slow_mig_call_delays_no_claim_on_another_gpu() {
    let host = host_with("h100", 4);
    host.sim().partition(1, "1g.10gb@0").unwrap();
    let (_plugin, kubelet) = host.start(&[ON_DEMAND, "--nvml-timeout=600"]);
    let last_of_its_gpu = host.claim("last", &["gpu-3-mig-1g10gb-19-0"]);
    kubelet.prepare(&last_of_its_gpu).unwrap();
    host.sim().fail("nvmlDeviceCreateGpuInstanceWithPlacement", Effect::Hang, Some(0)).unwrap();
    let slow = host.claim("slow", &[&small(0)]);
    std::thread::scope(|scope| {
        let slow = scope.spawn(|| kubelet.prepare(&slow));
        wait_until("the slow call", || {
            std::fs::read_to_string(host.state("claims/uid-slow.json")).is_ok_and(|r| r.contains("creating"))
        });

        // The slow call lasts until all of these prepares have finished, so none can have waited for it.
        for device in ["gpu-2", "gpu-1-mig-1g10gb-19-0", "gpu-1-mig-1g10gb-19-1"] {
            let claim = host.claim(device, &[device]);
            kubelet.prepare(&claim).and_then(|_| kubelet.unprepare(&claim)).unwrap();
        }
        kubelet.unprepare(&last_of_its_gpu).unwrap();
        assert!(!slow.is_finished());
        host.sim().repair().unwrap();
        slow.join().unwrap().unwrap();
    });
}

#[test]
fn two_pods_switch_the_modes_of_many_gpus_without_blocking_each_other() {
    let host = host_with("h100", 4);
    let pods = [host.start(&[ON_DEMAND]), host.start(&[ON_DEMAND])];
    let churn = |number: usize| {
        let (claim, kubelet) = (
            host.claim(
                &format!("c{number}"),
                &[&format!("gpu-{}-mig-3g40gb-9-{}", number / 2, number % 2 * 4)],
            ),
            &pods[number % 2].1,
        );
        (0..3).for_each(|_| kubelet.prepare(&claim).and_then(|_| kubelet.unprepare(&claim)).unwrap());
    };
    std::thread::scope(|scope| (0..8).for_each(|number| drop(scope.spawn(move || churn(number)))));
    pods[0].1.prepare(&host.claim("whole", &["gpu-0", "gpu-1", "gpu-2", "gpu-3"])).unwrap();
    assert_eq!([0, 1, 2, 3].map(|gpu| mig_mode(&host, gpu)), [(false, false); 4]);
}

#[test]
fn a_vgpu_guest_publishes_what_its_host_gave_it_and_nothing_on_demand() {
    let host = host_with("h100", 2);
    host.sim().partition(1, "3g.40gb").unwrap();
    let card = *host.sim().state().unwrap().gpus[0].profile;
    let card = &*Box::leak(Box::new(gpu_sim::Profile {
        virtualization_mode: gpu_sim::model::profile::VGPU_GUEST,
        ..card
    }));
    host.sim().update(|state| state.gpus.iter_mut().for_each(|gpu| gpu.profile = card)).unwrap();
    for layout in ["--mig-layout=", "--mig-layout=1g.10gb"] {
        let (plugin, _) = host.start(&[ON_DEMAND, layout, "--mig-layout-mode=apply"]);
        plugin.wait_for_log("now publishes");
        host.wait_for_devices(&["gpu-0", "gpu-1-mig-3g40gb-9-0"]);
        if layout.ends_with("gb") {
            host.wait_for_event("gpu-1 can't have its declared MIG layout: it is a vGPU");
        }
    }
}

#[test]
fn a_whole_instance_gets_the_plain_compute_profile_and_not_the_nvl_one() {
    let host = host_with("gb200", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    let claim = host.claim("a", &["gpu-0-mig-7g186gb-0-0"]);
    kubelet.prepare(&claim).unwrap();
    kubelet.unprepare(&claim).unwrap();
    assert_eq!(host.claim_files(), NOTHING);
}
