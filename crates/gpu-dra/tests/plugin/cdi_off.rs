//! A container runtime that would start pods without their GPUs.

use serde_json::json;
use testkit::{Containerd, Host, assert_has, wait_for};

use crate::{NOTHING, host_with};

const SOCKET: &str = "/run/k3s/containerd/containerd.sock";

fn containerd(host: &Host, enable_cdi: bool) -> Containerd {
    Containerd::start(host, SOCKET, "v1.7.24", 1, &json!({"enableCDI": enable_cdi}))
}

#[test]
fn a_claim_waits_with_the_fix_until_cdi_is_on_also_while_the_runtime_restarts() {
    let host = host_with("h100", 1);
    let (off, (_plugin, kubelet)) = (containerd(&host, false), host.start(&[]));
    let claim = host.claim("a", &["gpu-0"]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "enable_cdi = true");
    assert_eq!(host.claim_files(), NOTHING);
    host.wait_for_event("enable_cdi = true");

    drop(off);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "enable_cdi = true");
    let on = containerd(&host, true);
    wait_for("a prepare", || kubelet.prepare(&claim), Result::is_ok).unwrap();

    drop(on);
    let _off = containerd(&host, false);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "enable_cdi = true");
    kubelet.unprepare(&claim).unwrap();
}

#[test]
fn only_a_definite_off_from_the_runtime_that_has_the_pods_refuses() {
    for (version, pods, config, flags, refusal) in [
        ("v2.1.0", 1, json!({}), "", None),
        ("v2.1.0", 1, json!({"enableCDI": null}), "", None),
        ("v1.7.24", 1, json!("unexpected"), "", None),
        ("v1.7.24", 0, json!({"enableCDI": false}), "", None),
        ("v1.7.24", 1, json!({"enableCDI": false}), "--skip-cdi-check", None),
        ("v2.1.0", 1, json!({"enableCDI": false}), "", Some("enable_cdi = true")),
        ("1.6.20~ds1", 1, json!({}), "", Some("1.7 or later")),
    ] {
        let host = host_with("l4", 1);
        let _runtime = Containerd::start(&host, SOCKET, version, pods, &config);
        let (_plugin, kubelet) = host.start(&Vec::from_iter(flags.split_whitespace()));
        match (kubelet.prepare(&host.claim("a", &["gpu-0"])), refusal) {
            (prepared, None) => drop(prepared.unwrap()),
            (prepared, Some(fix)) => assert_has(prepared.unwrap_err(), fix),
        }
    }
}

#[test]
fn a_runtime_that_has_never_answered_in_time_may_have_cdi_off() {
    let host = host_with("l4", 1);
    drop(containerd(&host, true));
    let (socket, claim) = (host.path(format!("host{SOCKET}")), host.claim("a", &["gpu-0"]));
    let _silent = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    let (_plugin, kubelet) = host.start(&[]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "containerd does not answer");
    std::fs::remove_file(socket).unwrap();
    let _on = containerd(&host, true);
    kubelet.prepare(&claim).unwrap();
}
