//! The vendor-neutral half of a Kubernetes DRA driver, for `resource.k8s.io/v1` (1.34 and later).
//!
//! - [`Server`] registers with the kubelet, passes its calls to a [`Driver`], and streams the devices' health.
//! - [`Claims`] reads a claim's allocation, and checks that it is the claim that the kubelet means.
//! - [`Publisher`] keeps a node's ResourceSlices equal to a [`Pool`].
//! - [`OwnNode`] follows the Node's labels and annotations, and writes labels. [`Events`] reports on it.
//! - [`RuntimeStatus`] is what a container runtime says of itself.
//! - [`serve_probes`] answers the pod's liveness and readiness probes.

mod backoff;
mod claim_error;
mod claim_ref;
mod claims;
mod client;
mod cri;
mod device_status;
mod driver;
mod events;
mod health;
mod own_node;
mod probes;
mod proto;
mod quantity;
mod registration;
mod request;
mod self_signed;
mod server;
mod slices;
mod sockets;

pub use claim_error::ClaimError;
pub use claim_ref::{ClaimRef, InvalidClaimRef};
pub use claims::{Allocation, Claims, PodRef};
pub use client::{ConnectError, connect, connect_in_context, watch};
pub use cri::{RuntimeError, RuntimeStatus};
pub use device_status::DeviceStatus;
pub use driver::{Driver, PreparedDevice};
pub use events::Events;
pub use health::{DeviceHealth, Health};
pub use own_node::{NodeMetadata, OwnNode};
pub use probes::serve_probes;
pub use quantity::binary_quantity;
pub use registration::Registration;
pub use request::{RequestError, Step, describe};
pub use server::{Server, ServerConfig, Status};
pub use slices::{
    Partitionable, Pool, Pools, Progress, PublishError, Publisher, SliceWriter, is_placeholder,
};
pub use sockets::SocketError;
