//! A warning at the start, if the container runtime ignores CDI.

use std::path::PathBuf;

use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};

use crate::host::Runtime;

/// With CDI off, containerd starts pods without their GPUs and without an error.
pub async fn warn_if_cdi_is_off(client: Client, node_name: String, host_proc: PathBuf) {
    let Ok(node) = Api::<Node>::all(client).get(&node_name).await else { return };
    let version =
        node.status.and_then(|status| status.node_info).unwrap_or_default().container_runtime_version;
    if let Ok(Ok(running)) = tokio::task::spawn_blocking(move || Runtime::running(&host_proc)).await
        && running.iter().all(|runtime| runtime.has_cdi_on(Some(&version)) == Some(false))
        && let Some(Runtime { config, .. }) = running.last()
    {
        tracing::error!(
            "CDI seems to be off in {version}, so pods would start without their GPUs. Set `enable_cdi = true` \
             in the CRI plugin's section of {config}, and restart containerd"
        );
    }
}
