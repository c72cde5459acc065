use std::fs;

use testkit::{assert_has, complaint_of, names_in, probe};

use crate::{NOTHING, PROGRAM, host_with};

#[test]
fn until_the_kubelet_calls_it_is_alive_but_not_ready_and_publishes_nothing() {
    let host = host_with("h100", 1);
    let plugin = host.spawn(&["--healthcheck-port=0"]);
    plugin.wait_for_log("point the plugin's kubelet directories there");
    let port = plugin.port("probes");
    assert_eq!((probe(port, "liveness"), probe(port, "readiness"), host.devices()), (true, false, None));

    plugin.register();
    host.wait_for_devices(&["gpu-0"]);
    assert!(probe(port, "readiness") && probe(port, ""));

    fs::remove_dir_all(host.path("registry")).unwrap();
    assert!(!probe(port, "liveness"), "only a restart brings the socket back");
}

#[test]
fn stopping_removes_its_sockets_and_leaves_slices_and_claims() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[]);
    host.wait_for_devices(&["gpu-0"]);
    let devices = kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();

    plugin.terminate();
    assert_eq!(names_in(host.path("registry")), NOTHING);
    assert!(!names_in(host.state("")).iter().any(|name| name.ends_with(".sock")));
    assert!(host.devices().is_some() && host.edits(&devices).is_some());
}

#[test]
fn a_killed_instances_sockets_are_swept_and_no_others() {
    let host = host_with("h100", 1);
    drop(host.start(&[]));
    drop(std::os::unix::net::UnixListener::bind(host.path("registry/other.example.com-reg.sock")).unwrap());
    let _running = [host.start(&[]), host.start(&[])];
    assert_eq!(names_in(host.path("registry")).len(), 3);
}

#[test]
fn the_go_drivers_flags_are_accepted() {
    let host = host_with("h100", 1);
    let flags = "-v 4 --logging-format=json --namespace=a --image-name=b --kube-api-qps=5 --kube-api-burst=10 \
                 --healthcheck-port -1 --feature-gates=DRAListTypeAttributes=true,ContextualLogging=true,";
    let (plugin, kubelet) = host.start(&flags.split_whitespace().collect::<Vec<_>>());
    kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();

    let log = plugin.wait_for_log("DRAListTypeAttributes is on, but this release lacks");
    let lines: Vec<serde_json::Value> =
        log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert!(
        lines.iter().any(|line| line["message"] == "prepare succeeded" && line["span"]["uid"] == "uid-a"),
        "{log}"
    );
}

#[test]
fn a_start_that_cannot_work_says_why() {
    let host = host_with("h100", 1);
    let long = host.path("d".repeat(100));
    for (flag, value, cause) in [
        ("--node-name", "Node 1", "lower-case letters"),
        ("--feature-gates", "Magic=true", "unknown gate"),
        ("--cdi-format", "xml", "json or yaml"),
        ("--kubeconfig", "/nonexistent", "no access to a cluster"),
        ("--kubelet-plugins-directory-path", long.to_str().unwrap(), "use a shorter directory"),
    ] {
        assert_has(complaint_of(host.command().args(["plugin", flag, value])), cause);
    }

    let alone = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::hard_link(PROGRAM, alone.path().join("gpu-dra")).unwrap();
    let host = testkit::Host::bare(alone.path().join("gpu-dra"));
    assert_has(complaint_of(host.command().arg("plugin")), "gpu-dra-hook is missing");
}
