//! `gpu-dra doctor`, on a healthy node and on broken ones.

mod cluster;
mod fleet;
mod hardware;
mod installation;
mod other_drivers;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use testkit::{Host, Kubelet, NODE, Plugin, assert_has, link, stdout_of, write};

use crate::host_with;

const CLASSES: &str = "/apis/resource.k8s.io/v1/deviceclasses";

/// Two GPUs, a kubelet, a containerd and the device classes, but no plugin.
fn node() -> Host {
    let host = host_with("h100", 2);
    run_on(&host, 1, &["kubelet"]);
    run_on(&host, 2, &["containerd", "--config", "/containerd.toml"]);
    configure_containerd(&host, "enable_cdi = true");
    set_kubelet(&host, "v1.34.3");
    // As on MicroK8s, the usual directory is a symlink that resolves only on the host.
    fs::create_dir_all(host.path("host").join(host.path("registry").strip_prefix("/").unwrap())).unwrap();
    link(host.path("host/var/lib/kubelet/plugins_registry"), host.path("registry"));
    for name in ["gpu.nvidia.com", "mig.nvidia.com"] {
        host.api.put(CLASSES, json!({"metadata": {"name": name}, "spec": {}}));
    }
    host
}

/// The same, with a plugin that has published both GPUs and prepared the claim `a` on the first.
fn serving_node() -> (Host, Plugin, Kubelet) {
    let host = node();
    let (plugin, kubelet) = host.start(&[]);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    (host, plugin, kubelet)
}

/// Like `serving_node`, after the plugin has stopped, so that nothing repairs what a test breaks.
fn served_node() -> Host {
    let (host, plugin, _) = serving_node();
    plugin.terminate();
    host
}

/// Gives the host a process whose root is the node's directory.
fn run_on(host: &Host, id: u32, command_line: &[&str]) {
    let process = host.path(format!("host/proc/{id}"));
    let _ = fs::remove_dir_all(&process);
    write(process.join("comm"), format!("{}\n", command_line[0]));
    write(process.join("cmdline"), command_line.join("\0"));
    link(process.join("root"), host.path(""));
}

fn configure_containerd(host: &Host, settings: &str) {
    write(host.path("containerd.toml"), format!("cdi_spec_dirs = [\"/cdi\"]\n{settings}\n"));
}

fn set_kubelet(host: &Host, version: &str) {
    let mut node = host.api.get(&format!("/api/v1/nodes/{NODE}")).unwrap();
    node["status"] =
        json!({"nodeInfo": {"kubeletVersion": version, "containerRuntimeVersion": "containerd://1.7.24"}});
    host.api.put("/api/v1/nodes", node);
}

fn doctor(host: &Host) -> Command {
    let mut command = host.command();
    command.arg("doctor");
    command
}

struct Report(Vec<Value>);

impl Report {
    fn of(host: &Host) -> Self {
        Self::from(&mut doctor(host))
    }

    /// Also checks that the exit code says whether anything failed.
    fn from(doctor: &mut Command) -> Self {
        let output = doctor.args(["-o", "json"]).output().unwrap();
        let json: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let report = Self(json["findings"].as_array().unwrap().clone());
        assert_eq!(json["failures"], report.checks("failed").len());
        assert_eq!(output.status.code(), Some(i32::from(json["failures"] != 0)));
        report
    }

    fn checks(&self, status: &str) -> Vec<&str> {
        let findings = self.0.iter().filter(|finding| finding["status"] == status);
        findings.map(|finding| finding["check"].as_str().unwrap()).collect()
    }

    #[track_caller]
    fn says(&self, check: &str, status: &str, detail: &str) -> &Value {
        let is_it = |finding: &&Value| {
            finding["check"] == check
                && finding["status"] == status
                && finding["detail"].as_str().unwrap().contains(detail)
        };
        self.0.iter().find(is_it).unwrap_or_else(|| panic!("no {check} {status} {detail:?} in {:#?}", self.0))
    }

    #[track_caller]
    fn fails(&self, check: &str, cause: &str, fix: &str) {
        assert_has(self.says(check, "failed", cause)["fix"].as_str().unwrap(), fix);
    }

    #[track_caller]
    fn passes(&self) -> &Self {
        assert!(self.checks("failed").is_empty(), "{:#?}", self.0);
        self
    }
}

/// Every name, size and time of change below the node's directory.
fn files(host: &Host) -> String {
    stdout_of(Command::new("find").arg(host.path("")).args([
        "-path",
        "*/root",
        "-prune",
        "-o",
        "-printf",
        "%p %s %C@\\n",
    ]))
}

#[test]
fn a_healthy_node_passes_every_check() {
    let (host, _plugin, _) = serving_node();
    let report = Report::of(&host);
    assert!(report.passes().checks("unchecked").is_empty(), "{:#?}", report.0);
    report.says("registration", "ok", "2 devices");
    report.says("records", "ok", "1 prepared claim");

    let text = stdout_of(&mut doctor(&host));
    assert_has(&text, "ok         nvml             2 GPUs answered\n");
    assert!(text.ends_with("\n0 failures, 0 unchecked\n") && !text.contains('\u{1b}'), "{text}");
}

#[test]
fn before_the_install_it_says_what_it_cannot_check() {
    let report = Report::of(&node());
    assert_eq!(
        report.passes().checks("unchecked"),
        ["health", "volume", "hook", "specs", "registration", "records"]
    );
}

#[test]
fn it_changes_nothing_on_the_node_or_in_the_cluster() {
    for host in [node(), served_node()] {
        let before = (files(&host), host.api.slices());
        Report::of(&host).says("nvml", "ok", "2 GPUs");
        assert_eq!((files(&host), host.api.slices()), before);
    }
}

#[test]
fn the_text_has_each_failure_s_fix_and_no_escape_of_others() {
    let host = node();
    configure_containerd(&host, "enable_cdi = true\ndefault_runtime_name = \"nvidia\u{1b}[2J\"");
    let output = doctor(&host).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_has(&text, r"FAILED     legacy-runtime   the default runtime of containerd is nvidia\u001b[2J");
    assert_has(&text, "   fix: set default_runtime_name back");
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(1), &b"gpu-dra: found 1 failure\n"[..]));
}
