//! `grpc.health.v1`, for the pod's probes.

use futures::stream::Empty;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{Request, Response};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::registration::Registration;
use crate::server::Status;

/// Serves the gRPC health services `liveness` (also `""`) and `readiness` until the future is dropped.
///
/// The plugin is live while its sockets accept connections, and ready once the kubelet has also registered it.
/// Neither probe checks the hardware: a restart would not repair it, and an unhealthy node must not stall a rollout.
/// While `status` is `None`, the server has not started yet, and the plugin is live but not ready.
pub async fn serve_probes(listener: TcpListener, status: watch::Receiver<Option<Status>>) {
    serve_probes_with_standby(listener, status, watch::channel(false).1).await;
}

/// Like [`serve_probes`], but a plugin without a server is ready while `standby` is true. That suits a plugin which
/// leaves its node to another driver for now, in a pod whose rollout must not wait for that.
pub async fn serve_probes_with_standby(
    listener: TcpListener,
    status: watch::Receiver<Option<Status>>,
    standby: watch::Receiver<bool>,
) {
    let (service, calls) = (HealthServer::new(Probes { status, standby }), TcpListenerStream::new(listener));
    if let Err(error) = tonic::transport::Server::builder().serve_with_incoming(service, calls).await {
        tracing::error!("cannot serve probes: {error}");
    }
}

struct Probes {
    status: watch::Receiver<Option<Status>>,
    standby: watch::Receiver<bool>,
}

#[tonic::async_trait]
impl Health for Probes {
    type WatchStream = Empty<Result<HealthCheckResponse, tonic::Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, tonic::Status> {
        let status = self.status.borrow().clone();
        let passes = match (request.get_ref().service.as_str(), status) {
            ("" | "liveness", None) => true,
            ("" | "liveness", Some(status)) => status.is_reachable(),
            ("readiness", None) => *self.standby.borrow(),
            ("readiness", Some(status)) => {
                status.registration() == Registration::Registered && status.is_reachable()
            }
            _ => return Err(tonic::Status::not_found("the services are liveness and readiness")),
        };
        let status = if passes { ServingStatus::Serving } else { ServingStatus::NotServing };
        Ok(Response::new(HealthCheckResponse { status: status.into() }))
    }

    async fn watch(
        &self,
        _: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, tonic::Status> {
        Err(tonic::Status::unimplemented("use Check"))
    }
}
