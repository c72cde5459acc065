//! Reads a container runtime's version and configuration over CRI.

use std::path::Path;

use tonic::transport::Endpoint;
use tonic::{Code, Status};

use crate::proto::cri::runtime_service_client::RuntimeServiceClient;
use crate::proto::cri::{ListPodSandboxRequest, StatusRequest, VersionRequest};

/// The same limit as the kubelet's.
const MAX_ANSWER_BYTES: usize = 16 << 20;

/// A running container runtime.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuntimeStatus {
    /// Such as `containerd`.
    pub name: String,
    /// Such as `v1.7.24`.
    pub version: String,
    /// Whether the runtime has any pod, which shows that a kubelet uses it.
    pub has_pods: bool,
    /// The runtime's effective configuration, as JSON. Empty if the runtime does not report it.
    pub config: String,
}

/// The step at which a container runtime failed to answer.
#[derive(Debug, thiserror::Error)]
pub enum RuntimeError {
    /// Connecting to the socket failed.
    #[error(transparent)]
    Connect(#[from] tonic::transport::Error),
    /// The `Version` call failed.
    #[error(transparent)]
    Version(Status),
    /// The `ListPodSandbox` call failed.
    #[error(transparent)]
    ListPods(Status),
    /// The `Status` call failed.
    #[error(transparent)]
    Status(Status),
}

impl RuntimeError {
    /// Whether the same call may succeed later. False if the socket does not serve CRI, or denies access.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Connect(_) => true,
            Self::Version(status) | Self::ListPods(status) | Self::Status(status) => {
                !matches!(status.code(), Code::Unimplemented | Code::PermissionDenied)
            }
        }
    }
}

impl RuntimeStatus {
    /// Queries the runtime that listens at `socket`. The caller must set a timeout.
    pub async fn ask(socket: &Path) -> Result<Self, RuntimeError> {
        let channel = Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await?;
        let mut runtime = RuntimeServiceClient::new(channel).max_decoding_message_size(MAX_ANSWER_BYTES);
        let version = runtime.version(VersionRequest {}).await.map_err(RuntimeError::Version)?.into_inner();
        let pods = runtime.list_pod_sandbox(ListPodSandboxRequest {}).await;
        let pods = pods.map_err(RuntimeError::ListPods)?.into_inner().items;
        let status = runtime.status(StatusRequest { verbose: true }).await;
        let mut info = status.map_err(RuntimeError::Status)?.into_inner().info;
        Ok(Self {
            name: version.runtime_name,
            version: version.runtime_version,
            has_pods: !pods.is_empty(),
            config: info.remove("config").unwrap_or_default(),
        })
    }
}
