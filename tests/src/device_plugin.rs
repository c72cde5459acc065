//! A stand-in for NVIDIA's device plugin, which the cluster's real kubelet takes for one.

use std::error::Error;
use std::path::{Path, PathBuf};

use bytes::{BufMut, Bytes};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio::runtime::Runtime;

use crate::Cluster;

const SOCKET: &str = "nvidia-gpu.sock";
/// A gRPC message follows a flag and its length.
const PREFIX_BYTES: usize = 5;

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
            tokio::spawn(async move {
                while let Ok((connection, _)) = listener.accept().await {
                    tokio::spawn(serve(connection, devices.clone()));
                }
            });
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

fn frame(message: &impl Message) -> Bytes {
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + message.encoded_len());
    bytes.put_u8(0);
    bytes.put_u32(message.encoded_len().try_into().unwrap());
    message.encode(&mut bytes).unwrap();
    bytes.into()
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

async fn serve(connection: UnixStream, devices: Bytes) -> Result<(), h2::Error> {
    let mut connection = h2::server::handshake(connection).await?;
    // Dropping either half of a call would reset it.
    let mut calls = Vec::new();
    while let Some((request, mut respond)) = connection.accept().await.transpose()? {
        let head = http::Response::builder().header("content-type", "application/grpc").body(()).unwrap();
        let mut body = respond.send_response(head, false)?;
        let (answer, is_last) = match request.uri().path() {
            "/v1beta1.DevicePlugin/ListAndWatch" => (devices.clone(), false),
            "/v1beta1.DevicePlugin/Allocate" => (frame(&Allocation { containers: vec![()] }), true),
            _options => (frame(&()), true),
        };
        body.send_data(answer, false)?;
        if is_last {
            body.send_trailers(
                [(http::HeaderName::from_static("grpc-status"), 0.into())].into_iter().collect(),
            )?;
        }
        calls.push((request, body));
    }
    Ok(())
}
