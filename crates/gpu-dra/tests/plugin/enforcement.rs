//! These hosts have no cgroup v2, so there can be no rules.

use testkit::{assert_has, complaint_of};

use crate::{each, host_with};

#[test]
fn without_cgroup_v2_it_says_so_once_reports_inactive_and_serves_claims() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&["--enforcement=enforce", "--http-endpoint=127.0.0.1:0"]);
    host.wait_for_event("enforcement is inactive: cgroup v2 is not mounted");
    plugin.wait_for_metric("nvidia_dra_enforcement_active{mode=\"enforce\"} 0");

    host.wait_for_devices(&["gpu-0"]);
    let edits = host.edits(&kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap()).unwrap();
    assert_eq!(each(&edits["hooks"], "hookName"), ["createRuntime"]);
    assert_eq!(plugin.log().matches("enforcement").count(), 1);
}

#[test]
fn by_default_it_is_silent_reads_no_pod_and_adds_no_hook() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    let edits = host.edits(&kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap()).unwrap();
    assert_eq!(each(&edits["hooks"], "hookName"), ["createRuntime"]);
    assert!(!plugin.log().contains("enforcement"));
    assert!(!host.api.requests().iter().any(|request| request.contains("/pods")));
}

#[test]
fn a_pattern_is_refused_as_an_exempt_namespace() {
    let host = host_with("h100", 1);
    let complaint = complaint_of(host.command().args(["plugin", "--enforcement-exempt-namespaces=a,kube-*"]));
    assert_has(complaint, "whole name");
}
