use cdi::{Spec, Version};
use serde_json::json;

use crate::{plain_spec, spec_with};

fn changed(change: impl FnOnce(&mut Spec)) -> Spec {
    let mut spec = plain_spec();
    change(&mut spec);
    spec
}

#[test]
fn each_feature_raises_the_minimum_version() {
    let mount = |kind| json!({"mounts": [{"hostPath": "/a", "containerPath": "/b", "type": kind}]});
    let cases = [
        (plain_spec(), Version::V0_3_0),
        (spec_with(mount("")), Version::V0_3_0),
        (spec_with(mount("bind")), Version::V0_4_0),
        (spec_with(json!({"deviceNodes": [{"path": "/dev/a", "hostPath": ""}]})), Version::V0_3_0),
        (spec_with(json!({"deviceNodes": [{"path": "/dev/a", "hostPath": "/b"}]})), Version::V0_5_0),
        (changed(|s| s.devices[0].name = "0".into()), Version::V0_5_0),
        (changed(|s| s.kind = "example.com/a.b".into()), Version::V0_6_0),
        (changed(|s| s.annotations = [("a".into(), "b".into())].into()), Version::V0_6_0),
        (changed(|s| s.devices[0].annotations = [("a".into(), "b".into())].into()), Version::V0_6_0),
        (spec_with(json!({"intelRdt": {}})), Version::V0_7_0),
        (changed(|s| s.container_edits.additional_gids = vec![44]), Version::V0_7_0),
        (spec_with(json!({"intelRdt": {"schemata": []}})), Version::V1_1_0),
        (spec_with(json!({"intelRdt": {"enableMonitoring": true}})), Version::V1_1_0),
        (spec_with(json!({"netDevices": [{"hostInterfaceName": "a", "name": "b"}]})), Version::V1_1_0),
    ];
    for (spec, expected) in cases {
        assert_eq!(spec.minimum_version(), expected, "{spec:?}");
        assert_eq!(spec.validate(), Ok(()));
    }
}

#[test]
fn each_mistake_is_reported_at_its_field() {
    let net = |host, name| json!({"hostInterfaceName": host, "name": name});
    let cases = [
        (changed(|s| s.cdi_version = Version::V0_2_0), "cdiVersion"),
        (changed(|s| s.kind = "gpu".into()), "kind"),
        (changed(|s| s.kind = "example.com/1gpu".into()), "kind"),
        (changed(|s| s.kind = "example.com/a/b".into()), "kind"),
        (changed(|s| s.kind = format!("example.com/{}", "a".repeat(64))), "kind"),
        (changed(|s| s.devices.clear()), "devices"),
        (changed(|s| s.devices[0].name = "1g.5gb+me".into()), "devices[0].name"),
        (changed(|s| s.devices.push(s.devices[0].clone())), "devices[1].name"),
        (changed(|s| s.annotations = [("a b".into(), String::new())].into()), "annotations"),
        (changed(|s| s.annotations = [("a".into(), "x".repeat(300_000))].into()), "annotations"),
        (changed(|s| s.container_edits.env = vec!["=1".into()]), "containerEdits.env[0]"),
        (spec_with(json!({})), "devices[0].containerEdits"),
        (spec_with(json!({"deviceNodes": [{"path": ""}]})), "deviceNodes[0].path"),
        (spec_with(json!({"deviceNodes": [{"path": "/a", "permissions": "rx"}]})), "permissions"),
        (spec_with(json!({"mounts": [{"hostPath": "", "containerPath": "/a"}]})), "mounts[0].hostPath"),
        (
            spec_with(json!({"hooks": [{"hookName": "poststop", "path": "/a", "env": ["A"]}]})),
            "hooks[0].env[0]",
        ),
        (spec_with(json!({"netDevices": [net("a", "x"), net("b", "x")]})), "netDevices[1].name"),
        (spec_with(json!({"netDevices": [net("a", "x"), net("a", "y")]})), "netDevices[1].hostInterfaceName"),
        (spec_with(json!({"intelRdt": {"closID": "../a"}})), "intelRdt.closID"),
    ];
    for (spec, field) in cases {
        let invalid = spec.validate().expect_err(field);
        assert!(invalid.field.ends_with(field), "expected {field}, got {invalid}");
    }
}

#[test]
fn names_follow_the_convention() {
    assert_eq!(cdi::qualified_name("example.com/gpu", "0"), "example.com/gpu=0");
    assert_eq!(cdi::spec_name("example.com/gpu"), "example.com-gpu");
    assert_eq!(cdi::transient_name("example.com/gpu", "a/b"), "example.com-gpu_a_b");
}
