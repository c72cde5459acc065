//! Asking a container runtime about itself, as the kubelet does.

use std::error::Error;
use std::path::Path;

use tonic::transport::Endpoint;

use crate::proto::cri::runtime_service_client::RuntimeServiceClient;
use crate::proto::cri::{ListPodSandboxRequest, StatusRequest, VersionRequest};

/// The kubelet's own limit.
const MAX_ANSWER_BYTES: usize = 16 << 20;

/// A running container runtime.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuntimeStatus {
    /// Such as `containerd`.
    pub name: String,
    /// Such as `v1.7.24`.
    pub version: String,
    /// Whether it has any pod, and so is a kubelet's.
    pub has_pods: bool,
    /// The settings that are in effect, as JSON. Empty if it does not tell.
    pub config: String,
}

impl RuntimeStatus {
    /// Asks the runtime that listens at `socket`. It has no deadline of its own.
    pub async fn ask(socket: &Path) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let channel = Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await?;
        let mut runtime = RuntimeServiceClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
        let version = runtime.version(VersionRequest {}).await?.into_inner();
        let pods = runtime.list_pod_sandbox(ListPodSandboxRequest {}).await?.into_inner().items;
        let mut info = runtime.status(StatusRequest { verbose: true }).await?.into_inner().info;
        Ok(Self {
            name: version.runtime_name,
            version: version.runtime_version,
            has_pods: !pods.is_empty(),
            config: info.remove("config").unwrap_or_default(),
        })
    }
}
