//! Checks for other software that gives containers the same GPUs.

use std::io::ErrorKind;
use std::path::Path;

use driver_volume::Root;
use model::devices::gpu_name;
use node::device_plugins::{Conflict, DevicePluginFinder};
use node::host::{Runtime, sockets};
use nvidia::Inventory;

use super::finding::{Finding, failed, note, ok, or_ok, unchecked};
use super::runtime::Runtimes;
use crate::local::Local;

const HOOK_DIRECTORIES: [&str; 3] =
    ["/usr/share/containers/oci/hooks.d", "/etc/containers/oci/hooks.d", "/run/containers/oci/hooks.d"];
const MAX_HOOK_BYTES: u64 = 64 << 10;
const LEAK: &str = "so an image that sets NVIDIA_VISIBLE_DEVICES gets GPUs without a claim";

pub fn device_plugin(local: &Local<'_>, inventory: Option<&Inventory>) -> Vec<Finding> {
    let overrides = tokio::sync::watch::channel(Some(local.overrides.clone())).1;
    let plugins = DevicePluginFinder::new(local.host, local.store, overrides).find();
    if let Some(Conflict::Unknown(cause)) = plugins.expected() {
        return vec![unchecked(format!("cannot tell, since {cause}"))];
    }
    let (live, pods) =
        (plugins.live().collect::<Vec<_>>().join(", "), plugins.pods().collect::<Vec<_>>().join(", "));
    if live.is_empty() && pods.is_empty() && plugins.expected().is_none() {
        return vec![match &plugins.checkpoint_error {
            None => ok("none hands out GPUs, and no pod has a GPU from one"),
            Some(cause) => {
                unchecked(format!("none is live, but the kubelet's checkpoint can't be read: {cause}"))
            }
        }];
    }
    let fix = match live.is_empty() && plugins.expected().is_none() {
        true => "let the pods end that have GPUs from it, or delete them",
        false => {
            "take the device plugin off this node, and label the node nvidia.com/gpu.deploy.device-plugin=false"
        }
    };
    let Some(inventory) = inventory else {
        let users = match plugins.expected() {
            Some(reason) => reason.to_string(),
            None if live.is_empty() => format!("pods with the UIDs {pods}"),
            None => live,
        };
        return vec![failed(format!("a device plugin's GPUs are in use here: {users}"), fix)];
    };
    let contested = inventory
        .gpus
        .iter()
        .filter_map(|gpu| Some(format!("{}: {}", gpu_name(gpu), plugins.conflict(gpu)?)));
    vec![match contested.collect::<Vec<_>>().join("\n") {
        none if none.is_empty() => {
            note("a device plugin has GPUs here, but none of those that this driver sees")
        }
        lines => failed(lines, fix),
    }]
}

pub fn go_driver(local: &Local<'_>) -> Vec<Finding> {
    vec![match sockets::go_driver(local.directory) {
        Ok(None) => ok("it does not run here"),
        Ok(Some(socket)) => failed(
            format!("the Go driver serves {}", socket.display()),
            "uninstall it; this driver takes its claims over",
        ),
        Err(cause) => unchecked(format!("cannot list {}: {cause}", local.directory.display())),
    }]
}

pub fn legacy_runtime(local: &Local<'_>, runtimes: &Runtimes) -> Vec<Finding> {
    let as_default = runtimes.running.iter().flatten().filter_map(|runtime| {
        let Runtime { name, config, .. } = runtime;
        let (key, default) = ["default_runtime_name", "default_runtime"]
            .into_iter()
            .find_map(|key| Some((key, runtime.setting(key)?.pop()?)))?;
        // The `nvidia-cdi` runtime is the same program, and also obeys NVIDIA_VISIBLE_DEVICES.
        default.starts_with("nvidia").then(|| {
            failed(
                format!("the default runtime of {name} is {default}, {LEAK}"),
                format!("set {key} back to runc or crun in {config} or the files that it includes, and restart {name}"),
            )
        })
    });
    let host = Root::open(&local.host.through_host_root("/".as_ref()));
    let as_hook = match &host {
        Ok(host) => {
            HOOK_DIRECTORIES.iter().flat_map(|directory| hooks_in(host, directory.as_ref())).collect()
        }
        Err(cause) => vec![unchecked(format!("cannot look for OCI hooks: {cause}"))],
    };
    let findings = runtimes.obstacle().into_iter().chain(as_default).chain(as_hook);
    or_ok(findings, "NVIDIA's runtime is neither the default nor an OCI hook")
}

fn hooks_in(host: &Root, directory: &Path) -> Vec<Finding> {
    let names = match host.resolve(directory).and_then(|entry| entry.list()) {
        Ok(names) => names,
        Err(error) if error.kind() == ErrorKind::NotFound => return Vec::new(),
        Err(cause) => return vec![unchecked(format!("cannot list {}: {cause}", directory.display()))],
    };
    let check = |name: &String| {
        let path = directory.join(name);
        match host.read(&path, MAX_HOOK_BYTES) {
            Ok(hook) => String::from_utf8_lossy(&hook).contains("nvidia-container").then(|| {
                failed(
                    format!("{} makes NVIDIA's runtime an OCI hook, {LEAK}", path.display()),
                    "remove that file",
                )
            }),
            Err(cause) => Some(unchecked(format!("cannot read {}: {cause}", path.display()))),
        }
    };
    names.iter().filter(|name| name.ends_with(".json")).filter_map(check).collect()
}
