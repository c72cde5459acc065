use std::path::Path;

use cdi::{RootTransform, Side, Spec, Version};
use serde_json::{Value, json};

use crate::spec_with;

fn transformed(transform: &RootTransform, edits: Value) -> Spec {
    let mut spec = spec_with(edits);
    transform.apply(&mut spec);
    spec
}

/// Edits whose host paths lie under one root and whose container paths lie under another.
fn edits(host: &str, container: &str) -> Value {
    let hook = |name, program: &str, arguments: &str| {
        let args = json!([format!("{arguments}/a::{arguments}/b"), "--flag=/old/a"]);
        json!({"hookName": name, "path": format!("{program}/hook"), "args": args, "env": ["A=/old/a"]})
    };
    json!({
        "env": ["A=/old/a"],
        "deviceNodes": [{"path": format!("{container}/dev/a"), "hostPath": format!("{host}/dev/b")}],
        "mounts": [{"hostPath": format!("{host}/lib"), "containerPath": format!("{container}/lib")}],
        "hooks": [hook("createRuntime", host, host), hook("createContainer", host, container),
                  hook("startContainer", container, container)],
    })
}

#[test]
fn each_side_moves_only_its_own_paths() {
    let host = RootTransform::new(Side::Host, "/old", "/new");
    assert_eq!(transformed(&host, edits("/old", "/old")), spec_with(edits("/new", "/old")));
    let container = RootTransform::new(Side::Container, "/old", "/new");
    assert_eq!(transformed(&container, edits("/old", "/old")), spec_with(edits("/old", "/new")));
}

#[test]
fn roots_match_whole_components_and_the_longest_wins() {
    let transform =
        RootTransform::new(Side::Host, "/", "/run/driver").and("/dev", "/dev").and("/driver/", "/");
    for (from, to) in [
        ("/driver", "/"),
        ("/driver/lib", "/lib"),
        ("/driver-backup/x", "/run/driver/driver-backup/x"),
        ("/dev/nvidia0", "/dev/nvidia0"),
        ("relative", "relative"),
    ] {
        assert_eq!(transform.path(Path::new(from)).to_str(), Some(to));
    }
}

#[test]
fn a_host_path_is_written_only_where_it_differs_and_raises_the_version() {
    let mut spec = spec_with(json!({"deviceNodes": [{"path": "/dev/a"}]}));
    spec.cdi_version = Version::V0_3_0;
    RootTransform::new(Side::Host, "/", "/host").apply(&mut spec);
    assert_eq!(spec.devices[0].container_edits.device_nodes[0].host_path, Some("/host/dev/a".into()));
    assert_eq!(spec.cdi_version, Version::V0_5_0);

    RootTransform::new(Side::Host, "/host", "/").apply(&mut spec);
    assert_eq!(spec.devices[0].container_edits.device_nodes[0].host_path, None);
}
