//! A complete DRA driver for three made-up lamps. A container that claims the red lamp gets `LAMP_RED=on`.
//!
//! Run it as root on a node, with a kubeconfig or a service account: `lamp-driver NODE_NAME`.

use std::error::Error;
use std::sync::Arc;

use cdi::{ContainerEdits, Format, Spec, SpecDir};
use k8s_openapi::api::resource::v1::{Device, DeviceAttribute};
use kubelet_plugin::{ClaimRef, Claims, Driver, Pool, PreparedDevice, Publisher, Server, ServerConfig};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::Duration;

const DRIVER_NAME: &str = "lamp.example.com";
const CDI_KIND: &str = "example.com/lamp";
const COLOURS: [&str; 3] = ["red", "green", "blue"];

/// A device as the scheduler sees it. Claims can select it by its attributes.
fn lamp(colour: &str) -> Device {
    let attribute = DeviceAttribute { string: Some(colour.into()), ..Default::default() };
    Device {
        name: colour.into(),
        attributes: Some([("colour".into(), attribute)].into()),
        ..Default::default()
    }
}

struct Lamps {
    claims: Claims,
    specs: SpecDir,
}

impl Driver for Lamps {
    type Error = Box<dyn Error + Send + Sync>;

    /// Writes a CDI spec for the claim. The container runtime applies it to each container that uses the claim.
    async fn prepare(&self, claim: &ClaimRef) -> Result<Vec<PreparedDevice>, Self::Error> {
        let results = self.claims.allocation(claim).await?.devices.results.unwrap_or_default();
        let (mut cdi_devices, mut prepared) = (Vec::new(), Vec::new());
        // A claim can also have devices of other drivers.
        for result in results.into_iter().filter(|result| result.driver == DRIVER_NAME) {
            // CDI device names must be unique on the node, so they include the claim's UID.
            let name = format!("{}-{}", claim.uid, result.device);
            let env = vec![format!("LAMP_{}=on", result.device.to_uppercase())];
            cdi_devices.push(cdi::Device::new(&name, ContainerEdits { env, ..Default::default() }));
            prepared.push(PreparedDevice {
                request: result.request,
                pool: result.pool,
                device: result.device,
                cdi_ids: vec![cdi::qualified_name(CDI_KIND, &name)],
                share_id: result.share_id,
            });
        }
        let spec = Spec::new(CDI_KIND, ContainerEdits::default(), cdi_devices);
        self.specs.write(&cdi::transient_name(CDI_KIND, &claim.uid), &spec)?;
        Ok(prepared)
    }

    /// Removes the claim's CDI spec. This also succeeds if there is none.
    async fn unprepare(&self, claim: &ClaimRef) -> Result<(), Self::Error> {
        Ok(self.specs.remove(&cdi::transient_name(CDI_KIND, &claim.uid))?)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().init();
    let node = std::env::args().nth(1).ok_or("usage: lamp-driver NODE_NAME")?;
    let mut terminate = signal(SignalKind::terminate())?;
    let client = kubelet_plugin::connect(None).await?;

    let driver = Lamps {
        claims: Claims::new(client.clone(), Duration::from_secs(10)),
        specs: SpecDir::new("/var/run/cdi", Format::Json),
    };
    let server = Server::start(&ServerConfig::new(DRIVER_NAME), Arc::new(driver))?;

    // A real driver would send a new pool whenever its hardware changes.
    let pool = watch::Sender::new(Some(Pool::new(COLOURS.map(lamp).into())));
    let publish = async {
        // Devices that the kubelet can't prepare yet would attract pods that can't start.
        server.status().registered().await;
        Publisher::new(&client, DRIVER_NAME, &node).run(pool.subscribe()).await
    };
    tokio::select! {
        never = publish => match never {},
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
    server.shutdown().await;
    Ok(())
}
