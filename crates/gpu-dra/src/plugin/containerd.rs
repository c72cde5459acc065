//! Notices a container runtime that ignores CDI. The plugin never edits or restarts the runtime.

use std::fs;
use std::path::{Path, PathBuf};

use driver_volume::Root;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};

const DEFAULT_CONFIG: &str = "/etc/containerd/config.toml";
const MAX_CONFIG_BYTES: u64 = 1 << 20;

/// Only containerd 1.x has CDI off by default, and it then starts pods without their GPUs and without an error.
pub async fn warn_if_cdi_is_off(client: Client, node_name: String, host_proc: PathBuf) {
    let Ok(node) = Api::<Node>::all(client).get(&node_name).await else { return };
    let runtime =
        node.status.and_then(|status| status.node_info).unwrap_or_default().container_runtime_version;
    if runtime.starts_with("containerd://1.")
        && let Ok(Some(config)) = tokio::task::spawn_blocking(move || config_without_cdi(&host_proc)).await
    {
        tracing::error!(
            "CDI seems to be off in {runtime}, so pods would start without their GPUs. Set `enable_cdi = true` \
             under [plugins.\"io.containerd.grpc.v1.cri\"] in {config}, and restart containerd"
        );
    }
}

/// The configuration file of the host's containerd, unless one that runs may have CDI on.
fn config_without_cdi(proc: &Path) -> Option<String> {
    let processes = fs::read_dir(proc).ok()?.flatten().map(|entry| entry.path());
    let is_containerd =
        |process: &PathBuf| fs::read(process.join("comm")).is_ok_and(|name| name == b"containerd\n");
    let mut without = None;
    for process in processes.filter(is_containerd) {
        let arguments = fs::read_to_string(process.join("cmdline")).ok()?;
        let path = config_path(&arguments);
        let config = Root::open(&process.join("root")).ok()?.read(path, MAX_CONFIG_BYTES).unwrap_or_default();
        if may_enable_cdi(&String::from_utf8_lossy(&config)) {
            return None;
        }
        without = Some(path.to_owned());
    }
    without
}

fn config_path(command_line: &str) -> &str {
    let mut words = command_line.split(['\0', '=']).skip_while(|word| !matches!(*word, "-c" | "--config"));
    words.nth(1).unwrap_or(DEFAULT_CONFIG)
}

/// The setting may also be in any file that this one imports.
fn may_enable_cdi(config: &str) -> bool {
    let mut settings =
        config.lines().map(|line| line.split('#').next().unwrap_or_default().replace([' ', '\t'], ""));
    settings.any(|setting| {
        setting.contains("enable_cdi=true") || setting.starts_with("imports=") && setting != "imports=[]"
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_is_read_from_the_file_that_containerd_was_given() {
        let paths = ["containerd\0", "containerd\0-c\0/k3s.toml\0", "containerd\0--config=/a.toml\0"]
            .map(config_path);
        assert_eq!(paths, [DEFAULT_CONFIG, "/k3s.toml", "/a.toml"]);
        assert_eq!(["  enable_cdi = true # on", "imports = [\"conf.d/*\"]"].map(may_enable_cdi), [true; 2]);
        assert_eq!(
            ["# enable_cdi = true", "enable_cdi = false", "imports = []"].map(may_enable_cdi),
            [false; 3]
        );
    }
}
