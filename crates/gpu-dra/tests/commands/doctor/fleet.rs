//! `doctor --cluster` against stand-ins for whole clusters.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testkit::{assert_has, single_spaced, stdout_of, write};

use crate::gpu_dra;
use crate::status::scripted;

/// A healthy cluster that serves only ComputeDomains, and in which another driver publishes shared counters.
fn answer(request: &str, minor: &str, nodes_with_counters: usize) -> (u16, Value) {
    if request.starts_with("GET /version") {
        let mut version = json!(k8s_openapi::apimachinery::pkg::version::Info::default());
        version["minor"] = minor.into();
        return (200, version);
    }
    let spec = json!({"nodeName": "a", "containers": [{"name": "compute-domains", "args": ["compute-domain-plugin"]}]});
    let metadata = json!({"namespace": "gpu-dra", "name": "plugin"});
    let status = json!({"containerStatuses": [{"name": "compute-domains", "state": {"running": {}}}]});
    // Each node has two slices, which must count as one node.
    let slice = |number: usize| {
        let node = format!("n{}", number / 2);
        let pool = json!({"name": node, "generation": 1, "resourceSliceCount": 2});
        let counters = json!([{"name": "a", "counters": {}}]);
        json!({"metadata": {}, "spec": {"driver": "nic.example.com", "nodeName": node, "pool": pool, "sharedCounters": counters}})
    };
    let lists = |resource: &str| request.contains(&format!("/{resource}?"));
    let items = if lists("nodes") {
        vec![json!({"metadata": {"name": "a", "labels": {"nvidia.com/gpu.present": "true"}}})]
    } else if lists("daemonsets") {
        vec![json!({"metadata": metadata, "spec": {"selector": {}, "template": {"spec": spec}}})]
    } else if lists("pods") {
        vec![json!({"metadata": metadata, "spec": spec, "status": status})]
    } else if lists("resourceslices") && !request.contains("spec.driver") {
        (0..2 * nodes_with_counters).map(slice).collect()
    } else {
        Vec::new()
    };
    (200, json!({"metadata": {}, "items": items}))
}

/// The findings and warnings of a run that must pass, with single spaces.
fn findings(kubeconfig: &Path) -> String {
    let output = gpu_dra("doctor").args(["--cluster", "--kubeconfig"]).arg(kubeconfig).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    single_spaced(&text)
}

#[test]
fn with_only_compute_domains_a_node_neither_passes_nor_fails() {
    let text = findings(scripted(|request| answer(request, "34", 0)).path());
    assert_has(&text, "unchecked nodes only ComputeDomains are served");
    assert!(!text.contains("passed every check"), "{text}");
}

#[test]
fn many_nodes_with_any_drivers_counters_are_a_note_where_they_slow_the_scheduler() {
    let slow =
        [scripted(|request| answer(request, "35", 31)), scripted(|request| answer(request, "36+", 31))];
    for kubeconfig in slow {
        let text = findings(kubeconfig.path());
        for part in ["note scheduler 31 nodes publish shared counters", "mig.profiles", "docs/performance.md"]
        {
            assert_has(&text, part);
        }
    }
    for kubeconfig in [
        scripted(|request| answer(request, "36", 30)),
        scripted(|request| answer(request, "34", 31)),
        scripted(|request| answer(request, "37", 31)),
    ] {
        assert!(!findings(kubeconfig.path()).contains("scheduler"));
    }
}

#[test]
fn a_proxy_that_a_self_signed_server_rules_out_is_a_warning() {
    let (directory, proxy) = (tempfile::tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let flags =
        "req -x509 -newkey ed25519 -nodes -keyout /dev/null -subj /CN=k -addext subjectAltName=IP:127.0.0.1";
    let (certificate, path) = (directory.path().join("ca.crt"), directory.path().join("kubeconfig"));
    write(&certificate, stdout_of(Command::new("openssl").args(flags.split(' '))));

    let direct = scripted(|request| answer(request, "34", 0));
    let mut kubeconfig: Value = serde_json::from_slice(&std::fs::read(direct.path()).unwrap()).unwrap();
    let cluster = &mut kubeconfig["clusters"][0]["cluster"];
    let (server, proxy_url) = (cluster["server"].take(), format!("http://{}", proxy.local_addr().unwrap()));
    *cluster = json!({"server": server, "certificate-authority": certificate, "proxy-url": proxy_url});
    write(&path, kubeconfig.to_string());
    assert_has(findings(&path), "warning: the proxy is not used");
}
