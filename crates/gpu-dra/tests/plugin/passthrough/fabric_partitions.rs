//! With four GPUs, the module IDs are 1, 6, 3 and 8. Partition 0 has all, 1 has GPUs 0 and 2, 2 has GPUs 1 and 3, and
//! 3 to 6 have GPUs 0, 2, 1 and 3.

use gpu_sim::{Effect, Hardware, Iommu, Service};
use serde_json::{Value, json};
use testkit::{Host, assert_has, wait_for};

use super::{drivers, host_with_iommu, named, wait_for_the_release};

pub const GATES: &str = "--feature-gates=PassthroughSupport=true,FabricManagerPartitioning=true";

pub fn host_with_fabric() -> Host {
    let host = host_with_iommu("h100", 4);
    host.sim().set_fabric_manager(Service::Running).unwrap();
    host
}

pub fn active(host: &Host) -> Vec<u32> {
    host.sim().state().unwrap().fabric_manager.unwrap().active.into_iter().collect()
}

#[track_caller]
fn wait_for_attributes(host: &Host, device: &str, expected: [u32; 4]) {
    let read = || {
        let devices = host.devices().filter(|all| all.iter().any(|own| own["name"] == device))?;
        Some(
            ["gpuModuleID", "partition1", "partition2", "partition4"]
                .map(|name| named(&devices, device)["attributes"][name]["int"].clone()),
        )
    };
    wait_for("the attributes", read, |found| *found == Some(expected.map(Value::from)));
}

#[test]
fn a_partition_is_active_from_before_the_unbind_until_after_the_return() {
    let host = host_with_fabric();
    let (plugin, kubelet) = host.start(&[GATES]);
    wait_for_attributes(&host, "gpu-1", [6, 5, 2, 0]);
    wait_for_attributes(&host, "gpu-vfio-2", [3, 4, 1, 0]);

    let claim = host.claim("vm", &["gpu-vfio-0", "gpu-vfio-2"]);
    kubelet.prepare(&claim).unwrap();
    assert_eq!(host.sim().take_journal()[0], "activate 1");
    drop(plugin);
    host.api.wipe_slices();
    let (_plugin, kubelet) = host.start(&[GATES]);
    wait_for_attributes(&host, "gpu-vfio-2", [3, 4, 1, 0]);
    kubelet.prepare(&claim).unwrap();
    assert_eq!((host.sim().take_journal().len(), active(&host)), (0, vec![1]));

    kubelet.unprepare(&claim).unwrap();
    wait_for_the_release(&host);
    assert_eq!(host.sim().take_journal().last().unwrap(), "deactivate 1");
    assert_eq!((drivers(&host, 2).as_str(), active(&host)), ("nvidia", vec![]));
}

#[test]
fn gpus_that_are_no_partition_or_whose_links_fail_are_refused_and_stay_on_their_driver() {
    let host = host_with_fabric();
    let (_plugin, kubelet) = host.start(&[GATES]);
    let odd = host.claim("odd", &["gpu-vfio-0", "gpu-1"]);
    assert_has(kubelet.prepare(&odd).unwrap_err(), "module IDs are {1, 6}. Ask for N of {1, 2, 4} GPUs");
    kubelet.unprepare(&odd).unwrap();

    host.sim().fail("fmActivateFabricPartition", Effect::Unknown, None).unwrap();
    let untrained = host.claim("untrained", &["gpu-vfio-0"]);
    assert_has(kubelet.prepare(&untrained).unwrap_err(), "the training of an NVLink has failed");
    kubelet.unprepare(&untrained).unwrap();

    host.sim().update(|state| state.fabric_manager.as_mut().unwrap().active = [0].into()).unwrap();
    let overlapping = host.claim("overlapping", &["gpu-3"]);
    assert_has(kubelet.prepare(&overlapping).unwrap_err(), "overlaps the active partition 0");
    kubelet.unprepare(&overlapping).unwrap();
    assert_eq!((host.sim().take_journal().len(), active(&host)), (0, vec![0]));
}

#[test]
fn the_last_share_of_a_gpu_deactivates_its_partition() {
    let host = host_with_fabric();
    let (_plugin, kubelet) =
        host.start(&["--feature-gates=FabricManagerPartitioning=true", "--consumable-shares=4"]);
    let shares = ["a", "b"].map(|name| {
        let mut result = testkit::result("gpu", "gpu-0");
        result["shareID"] = name.into();
        host.claim_with(name, json!({"results": [result]}))
    });
    shares.iter().for_each(|share| drop(kubelet.prepare(share).unwrap()));
    kubelet.unprepare(&shares[0]).unwrap();
    assert_eq!(active(&host), [3]);
    kubelet.unprepare(&shares[1]).unwrap();
    assert_eq!(host.sim().take_journal(), ["activate 3", "deactivate 3"]);
}

#[test]
fn the_claims_partitions_outlast_each_kind_of_restart_of_fabric_manager() {
    let host = host_with_fabric();
    let (sim, (plugin, kubelet)) = (host.sim(), host.start(&[GATES]));
    let (vm, job) = (host.claim("vm", &["gpu-vfio-1", "gpu-vfio-3"]), host.claim("job", &["gpu-0"]));
    kubelet.prepare(&vm).unwrap();
    sim.take_journal();

    sim.set_fabric_manager(Service::Resuming).unwrap();
    kubelet.prepare(&job).unwrap();
    assert_eq!(sim.take_journal(), ["resume [2]", "activate 3"]);

    sim.set_fabric_manager(Service::Running).unwrap();
    host.wait_for_event("Fabric Manager had lost partition 2 of claim default/vm");
    wait_for("both partitions", || active(&host), |active| *active == [2, 3]);

    sim.set_fabric_manager(Service::Stopped).unwrap();
    drop(plugin);
    host.api.wipe_slices();
    let (_plugin, kubelet) = host.start(&[GATES]);
    wait_for_attributes(&host, "gpu-vfio-3", [8, 6, 2, 0]);
    kubelet.prepare(&vm).unwrap();
    assert_has(
        kubelet.prepare(&host.claim("new", &["gpu-2"])).unwrap_err(),
        "Fabric Manager does not answer at",
    );
    kubelet.unprepare(&job).unwrap();
    host.wait_for_event("claim default/job has ended, and its devices are unschedulable");
    sim.set_fabric_manager(Service::Resuming).unwrap();
    wait_for("the deactivation", || active(&host), |active| *active == [2]);
}

#[test]
fn a_claim_whose_record_is_lost_keeps_its_partition_through_a_restart_of_fabric_manager() {
    let host = host_with_fabric();
    let (_plugin, kubelet) = host.start(&[GATES]);
    kubelet.prepare(&host.claim("lost", &["gpu-0"])).unwrap();
    for file in ["claims/uid-lost.json".into(), format!("holders/{}/uid-lost", host.uuid(0))] {
        testkit::write(host.state(&file), "{");
    }
    host.sim().take_journal();
    host.sim().set_fabric_manager(Service::Resuming).unwrap();
    kubelet.prepare(&host.claim("next", &["gpu-1"])).unwrap();
    assert_eq!(host.sim().take_journal(), ["resume [3]", "activate 5"]);
}

#[test]
fn a_library_that_hangs_fails_only_its_call() {
    let host = host_with_fabric();
    let (_plugin, kubelet) = host.start(&[GATES, "--nvml-timeout=4"]);
    host.sim().fail("fmActivateFabricPartition", Effect::Hang, None).unwrap();
    let claim = host.claim("job", &["gpu-0"]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "has not ended after 4s");
    host.sim().repair().unwrap();
    kubelet.prepare(&claim).unwrap();
    assert_eq!(active(&host), [3]);
}

#[test]
fn an_older_fabric_manager_over_tcp_tells_the_module_ids_of_gpus_that_nvml_has_never_seen() {
    let host = Host::bare(crate::PROGRAM);
    let sim = host.install(&Hardware {
        driver_version: "535.230.02".parse().unwrap(),
        ..Hardware::new("a100", 4).unwrap()
    });
    (0..4).for_each(|gpu| sim.reserve_for_vms(gpu).unwrap());
    sim.set_iommu(Iommu::Legacy).and_then(|()| sim.set_fabric_manager(Service::Running)).unwrap();
    let (_plugin, kubelet) = host.start(&[GATES, "--fabric-manager-address="]);
    wait_for_attributes(&host, "gpu-vfio-3", [8, 6, 2, 0]);
    kubelet.prepare(&host.claim("vm", &["gpu-vfio-1", "gpu-vfio-3"])).unwrap();
    assert_eq!(active(&host), [2]);
}

#[test]
fn a_fabric_manager_without_partitions_changes_nothing_and_doctor_says_so() {
    let host = host_with_fabric();
    host.sim().set_fabric_manager(Service::Unpartitioned).unwrap();
    let (_plugin, kubelet) = host.start(&[GATES]);
    kubelet.prepare(&host.claim("job", &["gpu-0", "gpu-1"])).unwrap();
    let report = host.command().args(["doctor", GATES]).output().unwrap();
    assert_has(String::from_utf8_lossy(&report.stdout), "does not have FABRIC_MODE=1");
}
