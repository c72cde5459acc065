//! Broken drivers and GPUs.

use std::fs::{self, File};

use gpu_sim::Effect;
use serde_json::json;
use testkit::{Host, wait_until, write};

use super::{Report, doctor, node, served_node, serving_node};
use crate::{PROGRAM, driver_files};

#[test]
fn no_driver() {
    let report = Report::of(&Host::bare(PROGRAM));
    report.fails("driver", "no NVIDIA driver under", "--nvidia-driver-root");
    report.says("nvml", "unchecked", "no libnvidia-ml.so.1");
}

#[test]
fn no_kernel_module() {
    let host = node();
    host.sim().unload().unwrap();
    let report = Report::of(&host);
    report.fails("driver", "no kernel module is loaded", "modprobe nvidia");
    report.fails("nvml", "driver not loaded", "nvidia-smi");
}

#[test]
fn files_of_another_version_fail_unless_a_copy_is_saved() {
    let upgraded = |host: Host| {
        host.sim().install(&"590.44.01".parse().unwrap()).unwrap();
        Report::of(&host)
    };
    upgraded(node()).fails("driver", "but the files are 590.44.01", "reload the module");
    let report = upgraded(served_node());
    report.says("driver", "note", "serves its saved copy");
    report.says("nvml", "ok", "2 GPUs");
}

#[test]
fn no_libcuda() {
    let host = node();
    driver_files(&host, "libcuda.so*").iter().for_each(|path| fs::remove_file(path).unwrap());
    Report::of(&host).fails("driver", "no libcuda", "install the package");
}

#[test]
fn nvidia_uvm_is_missed_only_once_the_plugin_should_have_loaded_it() {
    let without_uvm = |host: Host| {
        host.sim().update(|state| state.uvm_loaded = false).unwrap();
        Report::of(&host)
    };
    without_uvm(node()).passes().says("device-nodes", "note", "the plugin loads it");
    without_uvm(served_node()).fails("device-nodes", "nvidia-uvm", "modprobe nvidia-uvm");
}

#[test]
fn a_lost_gpu() {
    let host = node();
    host.sim().lose(1).unwrap();
    let report = Report::of(&host);
    report.fails("nvml", "GPU 1 is left out", "reset the GPU");
    report.says("nvml", "ok", "1 GPU answered");
}

#[test]
fn a_hung_gpu() {
    let host = node();
    host.sim().fail("nvmlDeviceGetName", Effect::Hang, Some(0)).unwrap();
    Report::from(doctor(&host).arg("--nvml-timeout=2")).fails(
        "nvml",
        "GPU 0 is left out: no answer",
        "reset the GPU",
    );
}

#[test]
fn a_failed_row_remap() {
    let host = node();
    host.sim().remap(1, true).unwrap();
    Report::of(&host).fails("health", "gpu-1 could not replace a bad memory row", "replace the GPU");
    assert_eq!(crate::devices::as_json(&host)["gpus"][1]["faults"], json!(["a row remap has failed"]));
}

#[test]
fn a_recorded_xid_unless_health_checks_are_off() {
    let (host, _plugin, _) = serving_node();
    // Repeat the XID, since the plugin sees it only once its health watch has begun.
    wait_until("the fault", || host.sim().xid(1, 48).is_ok() && host.state("faults.json").exists());
    Report::of(&host).fails("health", "XID 48", "node-1 gpu.nvidia.com/reset=gpu-1@");
    let report = Report::from(doctor(&host).env("FEATURE_GATES", "NVMLDeviceHealthCheck=false"));
    report.passes().says("health", "unchecked", "is off");
}

#[test]
fn a_damaged_list_of_faults() {
    let host = served_node();
    write(host.state("faults.json"), "{");
    Report::of(&host).fails("health", "faults.json", "remove the file");
}

#[test]
fn an_excluded_gpu_is_left_alone() {
    let host = node();
    host.sim().lose(1).unwrap();
    host.annotate(json!({"gpu.nvidia.com/exclude": format!("{},GPU-typo", host.uuid(1))}));
    let report = Report::of(&host);
    report.passes().says("nvml", "note", &format!("{} is excluded", host.uuid(1)));
    report.says("nvml", "note", "GPU-typo in the annotation");
}

#[test]
fn in_maintenance_nvml_is_not_started() {
    let host = node();
    host.sim().fail("nvmlInit_v2", Effect::Unknown, None).unwrap();
    host.sim().lose(0).unwrap();
    host.annotate(json!({"gpu.nvidia.com/maintenance": "true"}));
    Report::of(&host).passes().says("nvml", "unchecked", "in maintenance by the annotation");
}

#[test]
fn it_makes_way_for_the_plugin_s_mode_change() {
    let host = served_node();
    let turn = File::create(host.state("locks/nvml")).unwrap();
    rustix::fs::fcntl_lock(&turn, rustix::fs::FlockOperation::LockExclusive).unwrap();
    Report::from(doctor(&host).arg("--nvml-timeout=1")).says("nvml", "unchecked", "other NVML work");
}

#[test]
fn the_fault_of_a_card_that_was_replaced_is_no_failure() {
    let (host, _plugin, _) = serving_node();
    wait_until("the fault", || host.sim().xid(1, 48).is_ok() && host.state("faults.json").exists());
    host.sim().update(|state| state.gpus[1].uuid = "GPU-new".into()).unwrap();
    Report::of(&host).says("health", "ok", "no fault");
}

#[test]
fn an_a100_outside_mig_mode_fails_only_where_partitions_are_made_on_demand() {
    let host = crate::host_with("a100", 2);
    host.sim().partition(1, "7g.40gb").unwrap();
    Report::of(&host).says("mig-mode", "note", "MIG mode is off on gpu-0, and");
    Report::from(super::doctor(&host).arg("--feature-gates=DynamicMIG=true"))
        .fails("mig-mode", "gpu-0", "-mig 1");
}
