//! A stand-in for NVIDIA's device plugin, which the cluster's real kubelet takes for one.

use std::error::Error;
use std::path::{Path, PathBuf};

use prost::Message;
use testkit::grpc::{frame, serve};
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Runtime;

use crate::Cluster;

const SOCKET: &str = "nvidia-gpu.sock";

#[derive(Message)]
struct RegisterRequest {
    #[prost(string, tag = "1")]
    version: String,
    #[prost(string, tag = "2")]
    endpoint: String,
    #[prost(string, tag = "3")]
    resource: String,
}

#[derive(Message)]
struct Devices {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<Device>,
}

#[derive(Message)]
struct Device {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(string, tag = "2")]
    health: String,
}

/// The answer to `Allocate`: the edits for each container, of which the kubelet asks for one at a time.
#[derive(Message)]
struct Allocation {
    #[prost(message, repeated, tag = "1")]
    containers: Vec<()>,
}

/// Offers `nvidia.com/gpu` until it is dropped. A pod that gets a device from it gets no device nodes.
pub struct DevicePlugin {
    socket: PathBuf,
    _serving: Runtime,
}

impl DevicePlugin {
    /// Returns once the kubelet has these devices, at least one, in its checkpoint.
    pub fn start(cluster: &Cluster, ids: &[&str]) -> Self {
        let directory = PathBuf::from(cluster.run("echo $STATE/kubelet/device-plugins"));
        let socket = directory.join(SOCKET);
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let devices = ids.iter().map(|id| Device { id: (*id).into(), health: "Healthy".into() }).collect();
        let devices = frame(&Devices { devices });
        let checkpoint = directory.join("kubelet_internal_checkpoint");
        // The last plugin's may list the same devices. The kubelet writes it anew from its memory.
        let _ = [&socket, &checkpoint].map(std::fs::remove_file);
        runtime.block_on(async {
            let listener = UnixListener::bind(&socket).unwrap();
            tokio::spawn(serve(listener, move |path| match path {
                "/v1beta1.DevicePlugin/ListAndWatch" => (devices.clone(), false),
                "/v1beta1.DevicePlugin/Allocate" => (frame(&Allocation { containers: vec![()] }), true),
                _options => (frame(&()), true),
            }));
            register(&directory).await.unwrap();
        });
        let has_all = |text: &String| ids.iter().all(|id| text.contains(&format!("{id:?}")));
        testkit::wait_for(
            "the kubelet's checkpoint",
            || std::fs::read_to_string(&checkpoint).unwrap_or_default(),
            has_all,
        );
        Self { socket, _serving: runtime }
    }
}

impl Drop for DevicePlugin {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.socket);
    }
}

async fn register(directory: &Path) -> Result<(), Box<dyn Error>> {
    let (mut client, connection) =
        h2::client::handshake(UnixStream::connect(directory.join("kubelet.sock")).await?).await?;
    tokio::spawn(connection);
    let head = http::Request::post("http://localhost/v1beta1.Registration/Register")
        .header("content-type", "application/grpc");
    let (response, mut body) = client.send_request(head.body(())?, false)?;
    let request = RegisterRequest {
        version: "v1beta1".into(),
        endpoint: SOCKET.into(),
        resource: "nvidia.com/gpu".into(),
    };
    body.send_data(frame(&request), true)?;
    // A call that fails has its status in the head.
    response.await?.headers().get("grpc-message").map_or(Ok(()), |refusal| Err(format!("{refusal:?}").into()))
}
