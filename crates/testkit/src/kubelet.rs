//! A stand-in for the kubelet. It speaks gRPC over bare HTTP/2 and declares its own messages, so it
//! shares no code with the plugin.

use std::collections::HashMap;
use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use crate::grpc::frame;
use crate::runtime::RUNTIME;
use crate::wait::TIMEOUT;

const DRA: &str = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin";

/// A claim, as the kubelet names it.
#[derive(Clone, PartialEq, Message)]
#[expect(missing_docs)]
pub struct Claim {
    #[prost(string, tag = "1")]
    pub namespace: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub name: String,
}

/// A prepared device.
#[derive(Clone, PartialEq, Message)]
#[expect(missing_docs)]
pub struct Device {
    #[prost(string, repeated, tag = "1")]
    pub requests: Vec<String>,
    #[prost(string, tag = "2")]
    pub pool: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, repeated, tag = "4")]
    pub cdi_ids: Vec<String>,
    #[prost(string, optional, tag = "5")]
    pub share_id: Option<String>,
}

/// One claim's devices, or its error.
pub type Prepared = Result<Vec<Device>, String>;

#[derive(Message)]
struct PluginInfo {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    endpoint: String,
    #[prost(string, repeated, tag = "4")]
    versions: Vec<String>,
}

#[derive(Message)]
struct Claims {
    #[prost(message, repeated, tag = "1")]
    claims: Vec<Claim>,
}

#[derive(Message)]
struct PrepareResponse {
    #[prost(map = "string, message", tag = "1")]
    claims: HashMap<String, PrepareResult>,
}

#[derive(PartialEq, Message)]
struct PrepareResult {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<Device>,
    #[prost(string, tag = "2")]
    error: String,
}

#[derive(Message)]
struct UnprepareResponse {
    /// A message whose only field is a string with number 1 is a `String` to prost.
    #[prost(map = "string, message", tag = "1")]
    claims: HashMap<String, String>,
}

#[derive(Message)]
struct HealthReport {
    #[prost(message, repeated, tag = "1")]
    devices: Vec<DeviceHealth>,
}

#[derive(Message)]
struct DeviceHealth {
    #[prost(message, optional, tag = "1")]
    device: Option<DeviceName>,
    #[prost(uint32, tag = "2")]
    health: u32,
    #[prost(string, tag = "5")]
    message: String,
}

#[derive(Message)]
struct DeviceName {
    #[prost(string, tag = "1")]
    pool: String,
    #[prost(string, tag = "2")]
    name: String,
}

/// The kubelet's view of one plugin instance.
#[derive(Clone, Debug)]
pub struct Kubelet {
    endpoint: PathBuf,
}

impl Kubelet {
    /// Does the handshake on a registration socket.
    pub fn register(socket: &Path) -> Self {
        let info: PluginInfo = call(socket, "pluginregistration.Registration/GetInfo", &(), TIMEOUT).unwrap();
        assert_eq!(info.kind, "DRAPlugin");
        assert!(["gpu.nvidia.com", "compute-domain.nvidia.com"].contains(&info.name.as_str()));
        assert!(socket.to_string_lossy().contains(&info.name));
        assert_eq!(info.versions[0], "v1.DRAPlugin");
        call::<()>(socket, "pluginregistration.Registration/NotifyRegistrationStatus", &true, TIMEOUT)
            .unwrap();
        Self { endpoint: info.endpoint.into() }
    }

    /// Prepares one claim.
    pub fn prepare(&self, claim: &Claim) -> Prepared {
        self.prepare_all(std::slice::from_ref(claim), TIMEOUT).unwrap().remove(0)
    }

    /// Prepares claims in one call. `None` if the call as a whole fails or takes over `limit`.
    pub fn prepare_all(&self, claims: &[Claim], limit: Duration) -> Option<Vec<Prepared>> {
        let request = Claims { claims: claims.into() };
        let answer: PrepareResponse =
            call(&self.endpoint, &format!("{DRA}/NodePrepareResources"), &request, limit).ok()?;
        assert_eq!(answer.claims.len(), claims.len(), "the kubelet wants exactly one result for each claim");
        let results = claims.iter().map(|claim| &answer.claims[&claim.uid]);
        Some(
            results
                .map(|r| if r.error.is_empty() { Ok(r.devices.clone()) } else { Err(r.error.clone()) })
                .collect(),
        )
    }

    /// The first report of a health stream, `v1` or `v1alpha1`: each device as `Healthy` or `Unhealthy: cause`.
    pub fn health(&self, version: &str) -> HashMap<String, String> {
        let method = format!("{version}.DRAResourceHealth/NodeWatchResources");
        let report: HealthReport = call(&self.endpoint, &method, &(), TIMEOUT).unwrap();
        let described = |DeviceHealth { device, health, message }| {
            let (device, state): (DeviceName, _) =
                (Option::unwrap(device), ["Unknown", "Healthy", "Unhealthy"][health as usize]);
            assert_eq!(device.pool, crate::NODE);
            (device.name, format!("{state}: {message}").trim_end_matches(": ").into())
        };
        report.devices.into_iter().map(described).collect()
    }

    /// Unprepares one claim. A call that fails as a whole is an error too.
    pub fn unprepare(&self, claim: &Claim) -> Result<(), String> {
        let request = Claims { claims: vec![claim.clone()] };
        let answer: UnprepareResponse =
            call(&self.endpoint, &format!("{DRA}/NodeUnprepareResources"), &request, TIMEOUT)
                .map_err(|error| error.to_string())?;
        Some(answer.claims[&claim.uid].clone()).filter(|error| !error.is_empty()).map_or(Ok(()), Err)
    }
}

/// Whether a gRPC probe of this service passes.
pub fn probe(port: u16, service: &str) -> bool {
    const SERVING: u32 = 1;
    let check = async {
        let stream = TcpStream::connect(("127.0.0.1", port)).await?;
        unary::<u32>(stream, "http://localhost/grpc.health.v1.Health/Check", &service.to_owned()).await
    };
    RUNTIME.block_on(check).unwrap() == SERVING
}

fn call<T: Message + Default>(
    socket: &Path,
    method: &str,
    request: &impl Message,
    limit: Duration,
) -> Result<T, Box<dyn Error>> {
    // As the kubelet does it: the socket's path is the authority.
    let uri = format!("http://{}/{method}", socket.to_str().unwrap().replace('/', "%2F"));
    let exchange = async { unary(UnixStream::connect(socket).await?, &uri, request).await };
    RUNTIME.block_on(async { tokio::time::timeout(limit, exchange).await })?
}

async fn unary<T: Message + Default>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    uri: &str,
    request: &impl Message,
) -> Result<T, Box<dyn Error>> {
    let (client, connection) = h2::client::handshake(stream).await?;
    tokio::spawn(connection);
    let head = http::Request::post(uri)
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(())?;
    let (response, mut body) = client.ready().await?.send_request(head, false)?;
    body.send_data(frame(request), true)?;

    let (mut body, mut framed) = (response.await?.into_body(), Vec::new());
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        framed.extend(chunk);
        // A stream's first message is enough.
        if framed.split_first_chunk().is_some_and(|([_, size @ ..], rest): (&[u8; 5], _)| {
            rest.len() >= u32::from_be_bytes(*size) as usize
        }) {
            break;
        }
    }
    Ok(T::decode(framed.get(5..).ok_or("the call failed as a whole")?)?)
}
