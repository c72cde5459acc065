//! The health stream, from which the kubelet fills in its pods' status.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::watch;
use tonic::{Request, Response, Status};

use crate::proto::{v1, v1alpha1 as proto};

/// Reports are repeated because the kubelet expires each after 30 s, and drops all when any instance's stream ends.
const REPEAT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_BYTES: usize = 1024;

/// The health of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceHealth {
    /// The device's pool.
    pub pool: String,
    /// The device's name.
    pub device: String,
    /// The device's state.
    pub health: Health,
}

/// A device's state, with the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    /// The driver knows of no fault.
    Healthy,
    /// The device has this fault.
    Unhealthy(String),
    /// The driver can't check the device, for this reason.
    Unknown(String),
}

#[derive(Clone)]
pub(crate) struct HealthService {
    pub(crate) devices: watch::Receiver<Vec<DeviceHealth>>,
    /// Closed at shutdown to end the streams. Otherwise the server would wait for them forever.
    pub(crate) running: watch::Receiver<()>,
}

type Reports = BoxStream<'static, Result<proto::NodeWatchResourcesResponse, Status>>;

impl HealthService {
    fn reports(&self) -> Reports {
        let mut service = self.clone();
        service.devices.mark_changed();
        let next = |mut service: Self| async move {
            tokio::select! {
                _ = service.running.changed() => return None,
                Ok(()) = service.devices.changed() => {}
                () = tokio::time::sleep(REPEAT) => {}
            }
            let devices = service.devices.borrow_and_update().iter().map(to_proto).collect();
            Some((Ok(proto::NodeWatchResourcesResponse { devices }), service))
        };
        futures::stream::unfold(service, next).boxed()
    }
}

fn to_proto(device: &DeviceHealth) -> proto::DeviceHealth {
    let (health, message) = match &device.health {
        Health::Healthy => (proto::HealthStatus::Healthy, ""),
        Health::Unhealthy(cause) => (proto::HealthStatus::Unhealthy, cause.as_str()),
        Health::Unknown(cause) => (proto::HealthStatus::Unknown, cause.as_str()),
    };
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    proto::DeviceHealth {
        device: Some(proto::DeviceIdentifier {
            pool_name: device.pool.clone(),
            device_name: device.device.clone(),
        }),
        health: health.into(),
        last_updated_time: now.as_secs().cast_signed(),
        message: message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].into(),
    }
}

macro_rules! serve_as {
    ($($package:ident),*) => {$(
        #[tonic::async_trait]
        impl $package::dra_resource_health_server::DraResourceHealth for HealthService {
            type NodeWatchResourcesStream = Reports;

            async fn node_watch_resources(
                &self,
                _: Request<proto::NodeWatchResourcesRequest>,
            ) -> Result<Response<Reports>, Status> {
                Ok(Response::new(self.reports()))
            }
        }
    )*};
}

serve_as!(proto, v1);
