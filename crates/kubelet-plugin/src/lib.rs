#![doc = include_str!("../README.md")]

mod backoff;
mod claim_error;
mod claim_ref;
mod claims;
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
mod server;
mod slices;
mod sockets;

pub use claim_error::ClaimError;
pub use claim_ref::{ClaimRef, InvalidClaimRef};
pub use claims::{Allocation, Claims, PodRef};
pub use client::{ConnectError, connect, describe, watch};
pub use cri::{RuntimeError, RuntimeStatus};
pub use device_status::DeviceStatus;
pub use driver::{Driver, PreparedDevice};
pub use events::Events;
pub use health::{DeviceHealth, Health};
pub use own_node::{NodeMetadata, OwnNode};
pub use probes::{serve_probes, serve_probes_with_standby};
pub use quantity::binary_quantity;
pub use registration::Registration;
pub use request::{RequestError, Step};
pub use server::{Server, ServerConfig, Status};
pub use slices::{
    Partitionable, Pool, Pools, Progress, PublishError, Publisher, SliceWriter, is_dns_label, is_placeholder,
};
pub use sockets::SocketError;
