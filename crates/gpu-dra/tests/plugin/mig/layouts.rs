use std::time::Duration;

use gpu_sim::Effect;
use serde_json::json;
use testkit::{Availability, Host, Kubelet, Plugin, assert_has, wait_for};

use super::{ON_DEMAND, mig_mode, partitions, small, wait_for_count};
use crate::{NOTHING, host_with};

fn applying(host: &Host, layout: &str) -> (Plugin, Kubelet) {
    host.start(&[
        "--mig-layout-mode=apply",
        "--mig-settle-time=1",
        "--kube-api-timeout=2",
        "--mig-layout",
        layout,
    ])
}

#[test]
fn verify_reports_each_difference_with_its_counts_and_changes_nothing() {
    let host = host_with("a100", 6);
    for (gpu, present) in [(0, "3g.20gb 3g.20gb"), (1, "3g.20gb:1+1 1g.5gb"), (3, ""), (4, "")] {
        host.sim().partition(gpu, present).unwrap();
    }
    let before = host.sim().state().unwrap();
    let (plugin, _) = host.start(&["--mig-layout=3g.20gb; 3=1g.7gb; 4=4g.20gb,4g.20gb; 5=none; 9=none"]);

    let reports = [
        "gpu-1 differs from its declared MIG layout: expected 2 x 3g.20gb, found 1 x 1g.5gb, 1 x 3g.20gb with 2 compute",
        "gpu-2 can't have its declared MIG layout: its MIG mode changes only with a GPU reset",
        "it has no size 1g.7gb, only 1g.5gb, 1g.5gb+me, 1g.10gb, 2g.10gb, 3g.20gb, 4g.20gb, 7g.40gb",
        "gpu-4 can't have its declared MIG layout: those partitions don't fit",
        "names gpu-9, which this node does not show",
    ];
    for report in reports {
        host.wait_for_event(report);
        assert_has(plugin.log(), report);
    }
    wait_for_count(&host, 7);
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!((host.api.events().len(), host.sim().state().unwrap()), (reports.len(), before));
}

#[test]
fn apply_cuts_each_gpu_as_declared_and_the_annotation_overrides_the_flag() {
    let host = host_with("h100", 3);
    host.sim().partition(1, "7g.80gb").unwrap();
    host.sim().partition(2, "3g.40gb:1+1").unwrap();
    let _running = applying(&host, "1g.10gb");
    wait_for_count(&host, 21);
    assert_eq!([0, 1, 2].map(|gpu| partitions(&host, gpu).len()), [7; 3]);

    let layout = format!("0=none; {}=1g.10gb*2,2g.20gb,3g.40gb; *=1g.20gb*", host.uuid(1));
    host.annotate(json!({"gpu.nvidia.com/mig-layout": layout}));
    wait_for_count(&host, 9);
    assert_eq!(mig_mode(&host, 0), (false, false));
    assert_eq!(partitions(&host, 1), ["2g.20gb@0", "1g.10gb@2", "1g.10gb@3", "3g.40gb@4"]);

    // Going back to the flag's layout would destroy what the operator has just asked for.
    let before = host.sim().state().unwrap();
    host.annotate(json!({"gpu.nvidia.com/mig-layout": "0=nothing"}));
    host.wait_for_event("the annotation gpu.nvidia.com/mig-layout is ignored");
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(host.sim().state().unwrap(), before);
}

#[test]
fn apply_withdraws_the_gpu_and_waits_for_every_kind_of_user() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = applying(&host, "");
    let (allocated, prepared) =
        (host.claim("allocated", &["gpu-0"]), host.claim("deleted-by-force", &["gpu-0"]));
    let pod = host.run_pod(&prepared);
    kubelet.prepare(&prepared).unwrap();
    host.delete_claim(&prepared);
    host.claim("elsewhere", &["gpu-01"]);
    host.sim().occupy(0, None).unwrap();
    host.annotate(json!({"gpu.nvidia.com/mig-layout": "7g.80gb"}));

    let held_back_by = |obstacle: &str| {
        host.wait_for_event(&format!("gpu-0 is withdrawn, but not yet repartitioned: {obstacle}"));
        assert_eq!((host.devices(), mig_mode(&host, 0)), (Some(Vec::new()), (false, false)));
    };
    held_back_by("claim default/allocated has gpu-0");
    host.delete_claim(&allocated);
    held_back_by("claim default/deleted-by-force has gpu-0");
    drop(pod);
    kubelet.unprepare(&prepared).unwrap();
    held_back_by("a process is running on it");
    host.sim().repair().unwrap();
    host.wait_for_devices(&["gpu-0-mig-7g80gb-0-0"]);
}

#[test]
fn nothing_is_cut_before_the_withdrawal_has_reached_the_api_server() {
    let host = host_with("h100", 1);
    host.annotate(json!({"gpu.nvidia.com/mig-layout": "1g.10gb"}));
    let plugin = host.spawn(&["--mig-layout-mode=apply", "--mig-settle-time=1"]);
    testkit::wait_until("the node's watch", || {
        host.api.requests().iter().filter(|r| r.ends_with("/nodes")).count() > 1
    });
    host.api.set(Availability::Stalled);
    plugin.register();
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(mig_mode(&host, 0), (false, false));
    host.api.set(Availability::Up);
    wait_for_count(&host, 7);
}

#[test]
fn after_a_reboot_the_partitions_come_back_for_the_claims_that_wait_for_them() {
    let host = host_with("h100", 1);
    // These match the layout, but are not where the plugin would have put them.
    host.sim().partition(0, "3g.40gb@0 1g.10gb@4 1g.10gb@5").unwrap();
    let (plugin, kubelet) = applying(&host, "3g.40gb,1g.10gb*2");
    let claim = host.claim("a", &["gpu-0-mig-3g40gb-9-0", &small(5)]);
    let devices = kubelet.prepare(&claim).unwrap();
    drop(plugin);
    host.sim().reboot().unwrap();

    let (_plugin, kubelet) = applying(&host, "3g.40gb,1g.10gb*2");
    assert_eq!(
        wait_for("the claim's partition", || kubelet.prepare(&claim), Result::is_ok).unwrap(),
        devices
    );
    assert!(host.edits(&devices).is_some());
}

#[test]
fn a_repartition_that_fails_halfway_is_reported_and_then_finished() {
    let host = host_with("a30", 1);
    host.sim().partition(0, "4g.24gb").unwrap();
    host.sim().fail("nvmlGpuInstanceCreateComputeInstance", Effect::Unknown, None).unwrap();
    let _running = applying(&host, "2g.12gb");
    host.wait_for_event("not yet repartitioned: nvmlGpuInstanceCreateComputeInstance");
    host.sim().repair().unwrap();
    host.wait_for_devices(&["gpu-0-mig-2g12gb-5-0", "gpu-0-mig-2g12gb-5-2"]);
}

#[test]
fn a_gpu_that_apply_cannot_change_stays_published_and_undeclared_ones_are_cut_on_demand() {
    let host = host_with("a100", 3);
    host.sim().partition(1, "7g.40gb").unwrap();
    host.sim().partition(2, "").unwrap();
    let _running = host.start(&[
        ON_DEMAND,
        "--mig-layout-mode=apply",
        "--mig-settle-time=1",
        "--mig-layout=0=1g.5gb; 1=none",
    ]);
    (0..2).for_each(|gpu| {
        host.wait_for_event(&format!(
            "gpu-{gpu} can't have its declared MIG layout: its MIG mode changes only"
        ))
    });
    wait_for_count(&host, 2 + 25);
    assert_eq!((mig_mode(&host, 0), partitions(&host, 1)), ((false, false), vec!["7g.40gb@0".into()]));
    assert_eq!(partitions(&host, 2), NOTHING);
}

#[test]
fn nothing_is_cut_while_the_schedulers_last_allocations_may_still_arrive() {
    let host = host_with("h100", 1);
    let _running = host.start(&["--mig-layout-mode=apply", "--mig-settle-time=300", "--mig-layout=1g.10gb"]);
    host.wait_for_devices(&[]);
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(mig_mode(&host, 0), (false, false));
}

#[test]
fn a_gpu_that_is_allocated_for_passthrough_is_not_cut() {
    let host = crate::passthrough::host_with_iommu("h100", 2);
    host.claim("vm", &["gpu-vfio-0"]);
    let layout = ["--mig-layout-mode=apply", "--mig-settle-time=1", "--mig-layout=7g.80gb"];
    let _running = host.start(&[&layout[..], &[crate::passthrough::VFIO]].concat());
    host.wait_for_event("gpu-0 is withdrawn, but not yet repartitioned: claim default/vm has gpu-vfio-0");
    host.wait_for_event("gpu-1 has been repartitioned");
    assert_eq!(mig_mode(&host, 0), (false, false));
}
