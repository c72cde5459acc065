//! The vendor-neutral half of a Kubernetes DRA driver, for `resource.k8s.io/v1` (1.34 and later).
//!
//! - [`Server`] registers with the kubelet, passes its calls to a [`Driver`], and streams the devices' health.
//! - [`Claims`] reads a claim's allocation, and checks that it is the claim that the kubelet means.
//! - [`Publisher`] keeps a node's ResourceSlices equal to a [`Pool`].
//! - [`OwnNode`] follows the Node's labels and annotations, and writes labels. [`Events`] reports on it.
//! - [`RuntimeStatus`] is what a container runtime says of itself.
//! - [`serve_probes`] answers the pod's liveness and readiness probes.

mod claims;
mod client;
mod cri;
mod device_status;
mod driver;
mod events;
mod health;
mod own_node;
mod probes;
mod quantity;
mod registration;
mod self_signed;
mod server;
mod slices;
mod sockets;

pub use claims::{Allocation, ClaimError, Claims, PodRef};
pub use client::{connect, connect_in_context, watch};
pub use cri::RuntimeStatus;
pub use device_status::DeviceStatus;
pub use driver::{ClaimRef, Driver, PreparedDevice};
pub use events::Events;
pub use health::{DeviceHealth, Health};
pub use own_node::{NodeMetadata, OwnNode};
pub use probes::serve_probes;
pub use quantity::binary_quantity;
pub use registration::Registration;
pub use server::{Server, ServerConfig, Status};
pub use slices::{Partitionable, Pool, Publisher, is_placeholder};
pub use sockets::SocketError;

mod proto {
    pub(crate) mod cri {
        tonic::include_proto!("runtime.v1");
    }
    pub(crate) mod dra {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
    }
    pub(crate) mod v1alpha1 {
        tonic::include_proto!("v1alpha1");
    }
    pub(crate) mod v1 {
        tonic::include_proto!("v1");
    }
    pub(crate) mod registration {
        tonic::include_proto!("pluginregistration");
    }
}

/// An error's cause in one line. kube's own texts stop at `ServiceError: client error (Connect)`,
/// or print a whole `Status`.
pub fn describe(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return format!("{} ({})", status.message, status.code);
    }
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    causes.last().map(ToString::to_string).unwrap_or_default()
}
