//! The plugin's two gRPC servers.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use backon::BackoffBuilder;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinHandle};
use tonic::body::Body;
use tonic::codegen::{Service, http};

use crate::backoff;
use crate::driver::{DraService, Driver};
use crate::health::HealthService;
use crate::proto::dra::dra_plugin_server::DraPluginServer;
use crate::proto::registration::registration_server::RegistrationServer;
use crate::proto::{v1, v1alpha1};
use crate::registration::{Registration, RegistrationService};
use crate::sockets::{self, SocketError, SocketFile};

/// The kubelet's timeout for one call. The pod's termination grace period must be longer.
const DRAIN_LIMIT: Duration = Duration::from_secs(45);
/// The pauses between warnings that the kubelet has not registered the plugin.
const FIRST_REMINDER: Duration = Duration::from_secs(10);
const LONGEST_REMINDER: Duration = Duration::from_secs(320);

/// The driver's name and socket directories. In a container, mount both directories at their host paths.
#[derive(Clone, Debug)]
pub struct ServerConfig {
    /// Such as `gpu.example.com`.
    pub driver_name: String,
    /// Usually `/var/lib/kubelet/plugins_registry`.
    pub registry_directory: PathBuf,
    /// Usually `/var/lib/kubelet/plugins/<driver name>`. Two drivers must not share this directory.
    pub plugin_directory: PathBuf,
}

impl ServerConfig {
    /// The usual directories, for a kubelet whose root directory is `/var/lib/kubelet`.
    pub fn new(driver_name: &str) -> Self {
        Self {
            driver_name: driver_name.into(),
            registry_directory: "/var/lib/kubelet/plugins_registry".into(),
            plugin_directory: Path::new("/var/lib/kubelet/plugins").join(driver_name),
        }
    }
}

/// Registers one driver with the kubelet and serves its calls. A process can run one server for each driver name.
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

        // The DRA socket comes first, because the kubelet may call it right after the registration.
        let (dra_socket, calls) = sockets::listen(&config.plugin_directory, "dra", &instance, "plugin")?;
        let health = HealthService { devices: driver.health(), running: running.clone() };
        let mut alpha = v1alpha1::dra_resource_health_server::DraResourceHealthServer::new(health.clone());
        let mut stable = v1::dra_resource_health_server::DraResourceHealthServer::new(health);
        let mut claims = DraPluginServer::new(DraService(driver));
        // Routed by hand, because tonic's router depends on a web framework.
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

    /// A handle through which other tasks can check the server.
    pub fn status(&self) -> Status {
        self.status.clone()
    }

    /// Whether another instance of this driver is serving on the node, as during a rollout.
    pub fn has_a_peer(&self) -> bool {
        sockets::has_live_peer(&self.dra_socket, "@plugin.sock")
    }

    /// Deregisters the driver, and waits for running calls to finish. The ResourceSlices stay for the next instance.
    pub async fn shutdown(self) {
        drop(self.registration_socket);
        self.status.sockets[0].task.abort();
        drop(self.stop);
        if tokio::time::timeout(DRAIN_LIMIT, self.dra).await.is_err() {
            tracing::warn!("stopping with calls still under way; the kubelet will repeat them");
        }
    }
}

/// The state of a [`Server`]'s registration and sockets.
#[derive(Clone, Debug)]
pub struct Status {
    registration: watch::Receiver<Registration>,
    /// The registration socket, then the DRA socket.
    sockets: [Socket; 2],
}

#[derive(Clone, Debug)]
struct Socket {
    path: PathBuf,
    /// Shows whether the file was replaced: the inode number is not reused while the socket is bound.
    inode: Option<u64>,
    task: AbortHandle,
}

fn inode_of(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|file| file.ino())
}

impl Status {
    /// The kubelet's latest answer to the registration.
    pub fn registration(&self) -> Registration {
        self.registration.borrow().clone()
    }

    /// Waits until the kubelet has accepted the plugin, and logs the likely cause while that takes long.
    pub async fn registered(&self) {
        let mut registration = self.registration.clone();
        for pause in backoff::doubling(FIRST_REMINDER, LONGEST_REMINDER).build() {
            match tokio::time::timeout(pause, registration.wait_for(|now| *now == Registration::Registered))
                .await
            {
                Ok(_) => return,
                Err(_) => tracing::warn!(
                    "the kubelet has not registered {}, so no device is published. If the kubelet has another root \
                     directory (k0s, MicroK8s, --root-dir), point the plugin's kubelet directories there",
                    self.sockets[0].path.display()
                ),
            }
        }
    }

    /// Whether the kubelet can still connect to both sockets. If not, only a restart recreates them.
    pub fn is_reachable(&self) -> bool {
        let is_served = |Socket { path, inode, task }: &Socket| {
            !task.is_finished() && inode_of(path).is_some_and(|now| Some(now) == *inode)
        };
        self.sockets.iter().all(is_served)
    }
}

#[cfg(test)]
mod tests {
    use tonic::transport::Endpoint;

    use super::*;
    use crate::claim_ref::ClaimRef;
    use crate::driver::PreparedDevice;
    use crate::proto::{dra, registration};

    /// Fails every prepare with its own name, which shows who got the call.
    struct Named(&'static str);

    impl Driver for Named {
        type Error = &'static str;

        async fn prepare(&self, _: &ClaimRef) -> Result<Vec<PreparedDevice>, Self::Error> {
            Err(self.0)
        }

        async fn unprepare(&self, _: &ClaimRef) -> Result<(), Self::Error> {
            Ok(())
        }
    }

    async fn call<T: prost::Message + Default + 'static>(
        socket: &Path,
        method: &'static str,
        request: impl prost::Message + 'static,
    ) -> T {
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display())).unwrap();
        let mut client = tonic::client::Grpc::new(endpoint.connect().await.unwrap());
        client.ready().await.unwrap();
        let (path, codec) =
            (http::uri::PathAndQuery::from_static(method), tonic_prost::ProstCodec::default());
        client.unary(tonic::Request::new(request), path, codec).await.unwrap().into_inner()
    }

    /// For each socket in the registry: the name that it registers, and the driver that answers at its endpoint.
    async fn plugins_in(registry: &Path) -> Vec<[String; 2]> {
        let mut plugins = Vec::new();
        for socket in registry.read_dir().unwrap() {
            let info: registration::PluginInfo =
                call(&socket.unwrap().path(), "/pluginregistration.Registration/GetInfo", ()).await;
            let claims = vec![dra::Claim { namespace: "n".into(), name: "c".into(), uid: "u".into() }];
            let method = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources";
            let answer: dra::NodePrepareResourcesResponse =
                call(info.endpoint.as_ref(), method, dra::NodePrepareResourcesRequest { claims }).await;
            plugins.push([info.name, answer.claims["u"].error.clone()]);
        }
        plugins.sort();
        plugins
    }

    #[tokio::test]
    async fn two_drivers_serve_side_by_side_and_stop_separately() {
        let root = tempfile::tempdir().unwrap();
        let registry = root.path().join("registry");
        // One name is a prefix of the other, like the prefix by which a server finds its stale sockets.
        let [first, second] = ["a.example", "a.example-b"].map(|name| {
            let (registry_directory, plugin_directory) = (registry.clone(), root.path().join(name));
            let config = ServerConfig { driver_name: name.into(), registry_directory, plugin_directory };
            Server::start(&config, Arc::new(Named(name))).unwrap()
        });
        assert_eq!(plugins_in(&registry).await, [["a.example"; 2], ["a.example-b"; 2]]);
        assert!(!first.has_a_peer() && !second.has_a_peer());

        let accepted = registration::RegistrationStatus { plugin_registered: true, error: String::new() };
        let method = "/pluginregistration.Registration/NotifyRegistrationStatus";
        call::<()>(&first.registration_socket.0, method, accepted).await;
        let states = [&first, &second].map(|server| server.status().registration());
        assert_eq!(states, [Registration::Registered, Registration::Waiting]);

        first.shutdown().await;
        assert_eq!(plugins_in(&registry).await, [["a.example-b"; 2]]);
        assert!(second.status().is_reachable());
    }
}
