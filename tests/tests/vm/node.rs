//! The virtual machine as a node with two simulated GPUs, of which a claim has the second.

use std::process::Command;

use e2e::program;
use gpu_sim::Hardware;
use testkit::{Host, Kubelet, Plugin, stdout_of};

/// The systemd slice that the kubelet would give a pod.
pub fn slice_of_pod(number: u8) -> String {
    format!("kubepods-burstable-pod00000000_0000_0000_0000_{number:012}.slice")
}

pub struct Node {
    /// The CDI IDs that the kubelet would pass to the runtime.
    pub cdi_ids: Vec<String>,
    pub plugin: Plugin,
    pub host: Host,
}

impl Node {
    /// `is_ready` is what the plugin logs once it can serve.
    pub fn start(flags: &[&str], is_ready: &str) -> Self {
        let host = Self::host_with(2);
        let (plugin, kubelet) = Self::start_plugin(&host, flags);
        plugin.wait_for_log(is_ready);
        let cdi_ids = kubelet.prepare(&host.claim("a", &["gpu-1"])).unwrap().remove(0).cdi_ids;
        Self { cdi_ids, plugin, host }
    }

    /// A host whose plugin runs in a pod's cgroup.
    pub fn host_with(gpus: u32) -> Host {
        let mut host = Host::bare(program("gpu-dra"));
        host.install(&Hardware::new("h100", gpus).unwrap());
        // In a user namespace a runtime binds the host's nodes. The plugin makes those only for a real module.
        stdout_of(Command::new("cp").arg("-af").arg(host.path("root/dev/.")).arg("/dev"));
        testkit::link(host.path("host/sys/fs/cgroup"), "/sys/fs/cgroup");
        host.api.put("/api/v1", serde_json::json!({"metadata": {"name": "pods"}, "items": []}));

        let (slice, plugin) = (slice_of_pod(0), program("gpu-dra"));
        let script =
            format!("#!/bin/sh\nexec systemd-run -q --scope --slice={slice} {} \"$@\"", plugin.display());
        testkit::write(host.path("script"), script);
        stdout_of(Command::new("install").args([host.path("script"), host.path("in-a-pod")]));
        host.switch_to(host.path("in-a-pod"));
        host
    }

    pub fn start_plugin(host: &Host, flags: &[&str]) -> (Plugin, Kubelet) {
        let as_in_the_chart = ["--cdi-root=/var/run/cdi", "--volume-root=/var/lib/gpu-dra"];
        host.start(&[&as_in_the_chart, flags].concat())
    }
}
