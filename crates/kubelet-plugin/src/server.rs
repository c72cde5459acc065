//! The plugin's two gRPC servers.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinHandle};
use tonic::body::Body;
use tonic::codegen::{Service, http};

use crate::driver::DraService;
use crate::health::HealthService;
use crate::proto::dra::dra_plugin_server::DraPluginServer;
use crate::proto::registration::registration_server::RegistrationServer;
use crate::proto::{v1, v1alpha1};
use crate::registration::RegistrationService;
use crate::sockets::{self, SocketFile};
use crate::{Driver, Registration, SocketError};

/// As long as the kubelet gives a call. The pod's grace period has to be longer.
const DRAIN_LIMIT: Duration = Duration::from_secs(45);
const REGISTRATION_REMINDER: Duration = Duration::from_secs(10);

/// Where the kubelet looks. In a container, both directories must have their host paths.
#[derive(Clone, Debug)]
pub struct ServerConfig {
    /// Such as `gpu.example.com`.
    pub driver_name: String,
    /// Usually `/var/lib/kubelet/plugins_registry`.
    pub registry_directory: PathBuf,
    /// The driver's own, usually `/var/lib/kubelet/plugins/<driver name>`.
    pub plugin_directory: PathBuf,
}

/// A plugin that the kubelet can call.
pub struct Server {
    registration_socket: SocketFile,
    dra_socket: SocketFile,
    status: Status,
    stop: watch::Sender<()>,
    dra: JoinHandle<Result<(), tonic::transport::Error>>,
}

impl Server {
    /// Starts serving on the current runtime.
    pub fn start(config: &ServerConfig, driver: Arc<impl Driver>) -> Result<Self, SocketError> {
        let instance = format!("{:08x}", RandomState::new().hash_one(()) >> 32);
        let (stop, mut running) = watch::channel(());

        // This one first: calls can follow a registration at once.
        let (dra_socket, calls) = sockets::listen(&config.plugin_directory, "dra", &instance, "plugin")?;
        let health = HealthService { devices: driver.health(), running: running.clone() };
        let mut alpha = v1alpha1::dra_resource_health_server::DraResourceHealthServer::new(health.clone());
        let mut stable = v1::dra_resource_health_server::DraResourceHealthServer::new(health);
        let mut claims = DraPluginServer::new(DraService(driver));
        // tonic's own router would bring a web framework.
        let service = tower::service_fn(move |request: http::Request<Body>| match request.uri().path() {
            path if path.starts_with("/v1alpha1.") => alpha.call(request),
            path if path.starts_with("/v1.") => stable.call(request),
            _ => claims.call(request),
        });
        let stopped = async move { running.changed().await.unwrap_or_default() };
        let dra = tokio::spawn(
            tonic::transport::Server::builder().serve_with_incoming_shutdown(service, calls, stopped),
        );

        let (registration_socket, calls) =
            sockets::listen(&config.registry_directory, &config.driver_name, &instance, "reg")?;
        let (state, registration) = watch::channel(Registration::Waiting);
        let endpoint = dra_socket.0.to_string_lossy().into_owned();
        let service = RegistrationService { driver_name: config.driver_name.clone(), endpoint, state };
        let registrar = tokio::spawn(
            tonic::transport::Server::builder().serve_with_incoming(RegistrationServer::new(service), calls),
        );

        let sockets = [(&registration_socket, &registrar), (&dra_socket, &dra)].map(|(file, task)| Socket {
            path: file.0.clone(),
            inode: inode_of(&file.0),
            task: task.abort_handle(),
        });
        Ok(Self { registration_socket, dra_socket, status: Status { registration, sockets }, stop, dra })
    }

    /// A view of the server for other tasks.
    pub fn status(&self) -> Status {
        self.status.clone()
    }

    /// Whether another instance is serving on this node, as in a rollout.
    pub fn has_a_peer(&self) -> bool {
        sockets::has_live_peer(&self.dra_socket, "@plugin.sock")
    }

    /// Deregisters, and lets the calls under way finish. The slices stay, for the next instance.
    pub async fn shutdown(self) {
        drop(self.registration_socket);
        drop(self.stop);
        if tokio::time::timeout(DRAIN_LIMIT, self.dra).await.is_err() {
            tracing::warn!("stopping with calls still under way; the kubelet will repeat them");
        }
    }
}

/// How a [`Server`] is doing.
#[derive(Clone, Debug)]
pub struct Status {
    registration: watch::Receiver<Registration>,
    sockets: [Socket; 2],
}

#[derive(Clone, Debug)]
struct Socket {
    path: PathBuf,
    /// No other file gets this number while the socket is bound.
    inode: Option<u64>,
    task: AbortHandle,
}

fn inode_of(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|file| file.ino())
}

impl Status {
    /// What the kubelet last said.
    pub fn registration(&self) -> Registration {
        self.registration.borrow().clone()
    }

    /// Waits until the kubelet has accepted the plugin, and meanwhile logs the likely cause.
    pub async fn registered(&self) {
        let mut registration = self.registration.clone();
        for pause in (0..).map(|reminders| REGISTRATION_REMINDER * (1 << u32::min(reminders, 5))) {
            match tokio::time::timeout(pause, registration.wait_for(|now| *now == Registration::Registered))
                .await
            {
                Ok(_) => return,
                Err(_) => tracing::warn!(
                    "the kubelet has not registered {}, so no device is offered. If the kubelet has another root \
                     directory (k0s, MicroK8s, --root-dir), point the plugin's kubelet directories there",
                    self.sockets[0].path.display()
                ),
            }
        }
    }

    /// Whether the kubelet could still connect. If not, only a restart makes the sockets anew.
    pub async fn is_reachable(&self) -> bool {
        let is_served = |Socket { path, inode, task }: &Socket| {
            !task.is_finished() && inode_of(path).is_some_and(|now| Some(now) == *inode)
        };
        self.sockets.iter().all(is_served)
    }
}
