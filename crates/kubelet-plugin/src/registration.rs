//! The handshake in which the kubelet learns of the plugin.

use tokio::sync::watch;
use tonic::{Request, Response, Status};

use crate::proto::registration::{self as proto, registration_server};

/// The kubelet's latest answer to the plugin's registration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Registration {
    /// The kubelet has not answered yet.
    Waiting,
    /// The kubelet accepted this instance, and will call it.
    Registered,
    /// The kubelet rejected the plugin, for this reason. The kubelet retries by itself.
    Refused(String),
}

pub(crate) struct RegistrationService {
    pub(crate) driver_name: String,
    pub(crate) endpoint: String,
    pub(crate) state: watch::Sender<Registration>,
}

#[tonic::async_trait]
impl registration_server::Registration for RegistrationService {
    async fn get_info(&self, _: Request<proto::InfoRequest>) -> Result<Response<proto::PluginInfo>, Status> {
        Ok(Response::new(proto::PluginInfo {
            r#type: "DRAPlugin".into(),
            name: self.driver_name.clone(),
            endpoint: self.endpoint.clone(),
            supported_versions: ["v1.DRAPlugin", "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"]
                .map(String::from)
                .into(),
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<proto::RegistrationStatus>,
    ) -> Result<Response<proto::RegistrationStatusResponse>, Status> {
        let status = request.into_inner();
        if status.plugin_registered {
            tracing::info!("registered with the kubelet");
            self.state.send_replace(Registration::Registered);
        } else {
            tracing::error!(
                "the kubelet refused the plugin, which needs Kubernetes 1.34 or later: {}",
                status.error
            );
            self.state.send_replace(Registration::Refused(status.error));
        }
        Ok(Response::new(proto::RegistrationStatusResponse {}))
    }
}
