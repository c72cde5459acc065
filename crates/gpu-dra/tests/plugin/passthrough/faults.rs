use gpu_sim::model::pci::{AUDIO, Function};
use testkit::{Host, assert_has, names_in, wait_for, wait_until};

use super::{VFIO, drivers, host_with_iommu, open_node, paths, wait_for_names, wait_for_the_release};

const ON_VFIO: &str = "vfio-pci[vfio-pci] vfio-pci[vfio-pci]";
const AS_BEFORE: &str = "nvidia snd_hda_intel";

fn host_with_audio() -> Host {
    let host = host_with_iommu("l4", 1);
    let add = |gpu: &mut gpu_sim::model::state::Gpu| {
        gpu.pci.functions.push(Function::bound_to(AUDIO));
        gpu.persistence = true;
    };
    host.sim().update_gpu(0, add).unwrap();
    host
}

fn assert_is_back(host: &Host) {
    wait_for_the_release(host);
    assert_eq!(drivers(host, 0), AS_BEFORE);
    assert!(host.sim().state().unwrap().gpus[0].persistence);
}

/// Kills the plugin after each write of a prepare in turn.
fn kill_each_prepare(kubelet_gives_up: bool) {
    let host = host_with_audio();
    for writes in 1..=6 {
        let ((_plugin, kubelet), claim) =
            (host.start(&[VFIO]), host.claim(&format!("vm{writes}"), &["gpu-vfio-0"]));
        host.kill_after_writes(writes);
        assert!(
            kubelet.prepare_all(std::slice::from_ref(&claim), std::time::Duration::from_secs(60)).is_none()
        );
        let (_plugin, kubelet) = host.start(&[VFIO]);
        kubelet.prepare(&host.claim("rival", &["gpu-0"])).unwrap_err();
        if !kubelet_gives_up {
            assert_eq!(paths(&host.edits(&kubelet.prepare(&claim).unwrap()).unwrap()), ["/dev/vfio/40"]);
            assert_eq!(drivers(&host, 0), ON_VFIO);
        }
        kubelet.unprepare(&claim).unwrap();
        assert_is_back(&host);
    }
}

#[test]
fn a_prepare_that_is_killed_at_any_step_is_completed() {
    kill_each_prepare(false);
}

#[test]
fn a_prepare_that_is_killed_at_any_step_is_undone() {
    kill_each_prepare(true);
}

#[test]
fn a_release_that_is_killed_at_any_step_ends_unaided_and_never_skips_the_reset() {
    let host = host_with_audio();
    let (mut _plugin, mut kubelet) = host.start(&[VFIO]);
    for writes in 1..=9 {
        let claim = host.claim(&format!("vm{writes}"), &["gpu-vfio-0"]);
        kubelet.prepare(&claim).unwrap();
        let resets = host.sim().state().unwrap().gpus[0].resets;
        host.kill_after_writes(writes);
        kubelet.unprepare(&claim).unwrap_err();
        (_plugin, kubelet) = host.start(&[VFIO]);
        assert_is_back(&host);
        assert!(host.sim().state().unwrap().gpus[0].resets > resets);
    }
}

#[test]
fn after_a_reboot_a_claim_is_bound_again_or_ends_with_nothing_to_undo() {
    let host = host_with_iommu("l4", 2);
    let (plugin, kubelet) = host.start(&[VFIO]);
    let [stays, ends] = [0, 1].map(|gpu| host.claim(&format!("vm{gpu}"), &[&format!("gpu-vfio-{gpu}")]));
    let devices = kubelet.prepare(&stays).unwrap();
    kubelet.prepare(&ends).unwrap();
    drop(plugin);
    host.sim().reboot().unwrap();
    std::fs::remove_dir_all(host.path("cdi")).unwrap();
    host.sim().take_journal();

    let (_plugin, kubelet) = host.start(&[VFIO]);
    wait_for_names(&host, "gpu-vfio-0 gpu-vfio-1");
    assert_eq!(host.edits(&devices), None, "the group's node may be another device's now");
    kubelet.unprepare(&ends).unwrap();
    assert_eq!(host.sim().take_journal(), crate::NOTHING);
    assert_eq!(kubelet.prepare(&stays).unwrap(), devices);
    assert_eq!([0, 1].map(|gpu| drivers(&host, gpu)), ["vfio-pci[vfio-pci]", "nvidia"]);
    wait_for_names(&host, "gpu-1 gpu-vfio-0 gpu-vfio-1");
}

#[test]
fn a_gpu_that_a_process_has_open_is_left_as_it_is() {
    let host = host_with_iommu("l4", 2);
    host.sim().reserve_for_vms(1).unwrap();
    let (_plugin, kubelet) = host.start(&[VFIO]);
    for (device, program, node) in
        [("gpu-vfio-0", "nv-hostengine", "nvidia0"), ("gpu-vfio-1", "qemu", "vfio/41")]
    {
        let (holder, claim) = (open_node(&host, program, node), host.claim(program, &[device]));
        let expected = format!("process {} ({program:?}) in pod tools/holder has it open", holder.pid());
        assert_has(kubelet.prepare(&claim).unwrap_err(), expected);
        kubelet.unprepare(&claim).unwrap();
    }
    assert_eq!(host.sim().take_journal(), crate::NOTHING);
}

#[test]
fn an_unbind_that_hangs_blocks_no_other_claim_names_its_holder_and_ends_right() {
    let host = host_with_iommu("l4", 3);
    let sim = host.sim();
    let flags = [VFIO, "--nvml-timeout=4", "--skip-hand-over-check"];
    let (plugin, kubelet) = host.start(&flags);
    let stuck = host.claim("stuck", &["gpu-vfio-0"]);
    sim.update_gpu(0, |gpu| gpu.busy = true).unwrap();
    let _holder = std::thread::scope(|scope| {
        let prepare = scope.spawn(|| kubelet.prepare(&stuck));
        wait_for(
            "the unbind",
            || std::fs::read_to_string(host.path("root/gpu-sim/journal")).unwrap_or_default(),
            |all| all.contains("unbind"),
        );
        let holder = open_node(&host, "late", "nvidia0");
        assert_has(
            prepare.join().unwrap().unwrap_err(),
            "the kernel has not finished the unbind of 0000:1a:00.0 from nvidia",
        );
        holder
    });
    host.wait_for_event(r#"("late") in pod tools/holder has the GPU open"#);

    drop(plugin);
    let (_plugin, kubelet) = host.start(&flags);
    assert_has(kubelet.prepare(&stuck).unwrap_err(), "an earlier unbind or bind of 0000:1a:00.0");
    kubelet.unprepare(&stuck).unwrap();
    kubelet.prepare(&host.claim("job", &["gpu-1"])).unwrap();
    kubelet.prepare(&host.claim("vm", &["gpu-vfio-2"])).unwrap();
    wait_for_names(&host, "gpu-1 gpu-vfio-1 gpu-vfio-2");

    sim.update_gpu(0, |gpu| gpu.busy = false).unwrap();
    wait_for_names(&host, "gpu-0 gpu-1 gpu-vfio-0 gpu-vfio-1 gpu-vfio-2");
    assert_eq!(drivers(&host, 0), "nvidia");
}

#[test]
fn a_gpu_is_not_reset_under_a_virtual_machine_that_outlives_its_claim() {
    let host = host_with_iommu("l4", 1);
    let (_plugin, kubelet) = host.start(&[VFIO, "--nvml-timeout=4"]);
    let claim = host.claim("vm", &["gpu-vfio-0"]);
    kubelet.prepare(&claim).unwrap();
    host.sim().update_gpu(0, |gpu| gpu.pci.has_vm = true).unwrap();
    let qemu = open_node(&host, "qemu", "vfio/40");
    kubelet.unprepare(&claim).unwrap();
    host.wait_for_event(r#"stays on VFIO: process"#);
    wait_for_names(&host, "");

    // A process can close the group's node and keep the device, so that only the kernel knows.
    drop(qemu);
    host.wait_for_event("has not finished the unbind of 0000:1a:00.0 from vfio-pci");
    assert_eq!(host.sim().state().unwrap().gpus[0].resets, 0);
    host.sim().update_gpu(0, |gpu| gpu.pci.has_vm = false).unwrap();
    wait_for_names(&host, "gpu-0 gpu-vfio-0");
    assert_eq!(host.sim().state().unwrap().gpus[0].resets, 1);
}

#[test]
fn a_gpu_that_is_lost_on_vfio_or_comes_back_faulty_is_not_published() {
    let host = host_with_iommu("h100", 2);
    let (sim, (_plugin, kubelet)) = (host.sim(), host.start(&[VFIO]));
    let [lost, faulty] = [0, 1].map(|gpu| host.claim(&format!("vm{gpu}"), &[&format!("gpu-vfio-{gpu}")]));
    [&lost, &faulty].iter().for_each(|claim| drop(kubelet.prepare(claim).unwrap()));
    sim.update_gpu(0, |gpu| gpu.lost = true).and_then(|()| sim.remap(1, true)).unwrap();
    wait_for(
        "the loss",
        || kubelet.health("v1"),
        |health| health["gpu-vfio-0"].contains("fallen off the bus"),
    );
    wait_for_names(&host, "gpu-vfio-1");

    [&lost, &faulty].iter().for_each(|claim| kubelet.unprepare(claim).unwrap());
    host.wait_for_event("the reset of 0000:1a:00.0 has failed");
    host.wait_for_event("a row remap has failed");
    wait_for_names(&host, "");
}

#[test]
fn a_gpu_comes_back_even_if_its_record_or_its_binding_is_lost() {
    let host = host_with_audio();
    for lost in ["vfio/0000:1a:00.0.json", "claims/uid-vm.json"] {
        let ((plugin, kubelet), claim) = (host.start(&[VFIO]), host.claim("vm", &["gpu-vfio-0"]));
        kubelet.prepare(&claim).unwrap();
        drop(plugin);
        if lost.starts_with("vfio") {
            std::fs::write(host.state(lost), "{").unwrap();
            let (_plugin, kubelet) = host.start(&[]);
            wait_for_names(&host, "");
            assert_eq!(drivers(&host, 0), ON_VFIO, "the claim still has it");
            kubelet.unprepare(&claim).unwrap();
            assert_is_back(&host);
        } else {
            std::fs::remove_file(host.state(lost)).unwrap();
            let _running = host.start(&[]);
            wait_until("the binding's end", || names_in(host.state("vfio")).is_empty());
            assert_eq!(drivers(&host, 0), AS_BEFORE);
        }
    }
}

#[test]
fn one_faulty_gpu_does_not_keep_the_other_gpus_of_its_claim() {
    let host = host_with_iommu("h100", 2);
    let ((_plugin, kubelet), claim) = (host.start(&[VFIO]), host.claim("vm", &["gpu-vfio-0", "gpu-vfio-1"]));
    kubelet.prepare(&claim).unwrap();
    host.sim().remap(0, true).unwrap();
    kubelet.unprepare(&claim).unwrap();
    wait_for_names(&host, "gpu-1 gpu-vfio-1");
    kubelet.prepare(&host.claim("job", &["gpu-1"])).unwrap();
}

#[test]
fn a_gpu_that_comes_back_during_maintenance_gets_its_settings_afterwards() {
    let host = host_with_audio();
    let ((plugin, kubelet), claim) = (host.start(&[VFIO]), host.claim("vm", &["gpu-vfio-0"]));
    kubelet.prepare(&claim).unwrap();
    drop(plugin);
    host.annotate(serde_json::json!({"gpu.nvidia.com/maintenance": "true"}));
    let (_plugin, kubelet) = host.start(&[VFIO]);
    kubelet.unprepare(&claim).unwrap();
    wait_until("the claim's end", || host.claim_files().is_empty());
    assert_eq!((drivers(&host, 0).as_str(), names_in(host.state("vfio")).len()), (AS_BEFORE, 1));

    host.annotate(serde_json::json!({}));
    assert_is_back(&host);
}
