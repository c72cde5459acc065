//! Clusters that are too old, unreachable or missing something.

use serde_json::Value;
use testkit::Availability;

use super::{CLASSES, Report, doctor, node, served_node, set_kubelet};

#[test]
fn old_versions() {
    let host = node();
    host.api.upgrade_to(33, 0);
    set_kubelet(&host, "v1.34.1+k3s1");
    let report = Report::of(&host);
    report.fails("cluster", "the API server is 1.33", "1.34 or later");
    report.fails("cluster", "deadlocks", "1.34.2");
}

#[test]
fn an_api_server_that_stalls_fails_and_no_credentials_leave_it_unchecked() {
    let host = node();
    host.api.set(Availability::Stalled);
    let report = Report::from(doctor(&host).arg("--kube-api-timeout=1"));
    report.fails("cluster", "no answer within 1s", "network");
    report.says("features", "unchecked", "could not be asked");

    let report = Report::from(doctor(&host).arg("--kubeconfig").arg(host.path("none")));
    report.passes().says("cluster", "unchecked", "no access to a cluster");
}

#[test]
fn another_node_s_name() {
    Report::from(doctor(&node()).arg("--node-name=other")).fails("cluster", "no node other", "--node-name");
}

#[test]
fn a_deleted_device_class() {
    let host = served_node();
    host.api.delete(&format!("{CLASSES}/mig.nvidia.com"));
    Report::of(&host).fails("classes", "mig.nvidia.com does not exist", "helm upgrade");
}

#[test]
fn a_feature_that_is_off_is_a_note() {
    let host = node();
    host.api.admit_with(|object| {
        for field in ["/spec/sharedCounters", "/spec/devices/0/taints"] {
            object.pointer_mut(field).map(Value::take);
        }
    });
    let report = Report::of(&host);
    report.passes().says("features", "note", "DRADeviceTaints is off");
    report.says("features", "note", "DRAPartitionableDevices is off");
    report.says("features", "ok", "DRAConsumableCapacity is on");
}
