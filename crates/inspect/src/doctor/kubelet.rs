//! Checks that the plugin's socket is in the kubelet's registry directory, and that the kubelet has registered it.

use std::fs;
use std::path::{Path, PathBuf};

use node::host::sockets::live_sockets;
use node::host::{flag_value, host_processes};

use super::api_server::Access;
use super::finding::{Finding, failed, not_installed, ok, unchecked};
use super::settings::Settings;
use crate::local::Local;
use output::text::counted;

const DEFAULT_ROOT: &str = "/var/lib/kubelet";
const SET_ROOT: &str = "kubeletPlugin.kubeletRootDirectoryPath";

pub fn directories(settings: &Settings, host_proc: &Path) -> Vec<Finding> {
    let registry = &settings.registry_directory;
    let on_host = |path: &Path| settings.installation.host.resolve_on_host(path);
    let finding = match kubelet_root(host_proc) {
        Some(root) if on_host(&root.join("plugins_registry")) == on_host(registry) => {
            ok(format!("the kubelet looks for plugins in {}", registry.display()))
        }
        Some(root) => failed(
            format!(
                "the kubelet's root is {}, so it does not look in {}",
                root.display(),
                registry.display()
            ),
            format!(
                "set the Helm value {SET_ROOT}={}; on the host, give doctor both kubelet directories",
                root.display()
            ),
        ),
        None => unchecked("no process of the host is called kubelet, so its root directory is unknown"),
    };
    vec![finding]
}

fn kubelet_root(host_proc: &Path) -> Option<PathBuf> {
    let (_, process) = host_processes(host_proc, &["kubelet"]).ok()?.pop()?;
    let command_line = fs::read_to_string(process.join("cmdline")).ok()?;
    Some(flag_value(&command_line, &["--root-dir"]).unwrap_or(DEFAULT_ROOT).into())
}

/// Uses the slices as evidence of registration: the plugin publishes only once it is registered, and the kubelet
/// removes an unregistered plugin's slices.
pub fn registration(settings: &Settings, local: &Local<'_>, answers: &Access) -> Vec<Finding> {
    if local.used_store.is_none() {
        return not_installed();
    }
    let registry = &settings.registry_directory;
    let is_ours = |name: &String| name.starts_with(local.driver.0) && name.ends_with("@reg.sock");
    let slices = answers.as_ref().and_then(|answers| answers.slices.as_ref());
    let finding = match (live_sockets(registry).map(|names| names.iter().any(is_ours)), slices) {
        (Err(cause), _) => unchecked(format!("cannot list {}: {cause}", registry.display())),
        (Ok(false), _) => failed(
            format!("no plugin listens in {}", registry.display()),
            "see with `kubectl describe pod` and `kubectl logs` why the plugin's pod does not serve this node",
        ),
        (Ok(true), Err(refusal)) => {
            unchecked(format!("the plugin listens, but its slices can't be read: {refusal}"))
        }
        (Ok(true), Ok(slices)) if slices.is_empty() => failed(
            "the plugin listens, but has published no slice, so the kubelet has likely not registered it",
            format!(
                "set the Helm value {SET_ROOT} to the kubelet's root; if it is right, the plugin's log says more"
            ),
        ),
        (Ok(true), Ok(slices)) => {
            let devices = slices.iter().flat_map(|slice| &slice.spec.devices).flatten();
            let devices = devices.filter(|device| !kubelet_plugin::is_placeholder(device)).count();
            ok(format!("the plugin listens, and has published {}", counted(devices, "device")))
        }
    };
    vec![finding]
}
