//! `gpu-dra controller`: publishes a pool of IMEX channels for each NVLink clique, and evicts pods from faulty GPUs.

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use kube::Client;
use kube_lease_manager::LeaseManagerBuilder;
use model::DriverName;
use process::Fatal;
use process::supervisor::Group;
use tokio::sync::watch;

use crate::{evictions, reconciler};

const LEASE_SECONDS: u64 = 15;
/// How long before it expires the Lease is renewed.
const RENEWAL_SECONDS: u64 = 5;
const RELEASE_LIMIT: Duration = Duration::from_secs(5);

pub struct Settings {
    pub driver: DriverName,
    pub kubeconfig: Option<PathBuf>,
    /// How long a pool outlasts its last node and its last claim. `None` if no IMEX pool is published.
    pub linger: Option<Duration>,
    /// If more nodes fail at once, no pod is evicted. `None` with evictions off.
    pub max_faulty_nodes: Option<usize>,
    /// `None` without leader election.
    pub lease: Option<Lease>,
}

pub struct Lease {
    pub namespace: String,
    pub name: String,
    /// This replica's name in the Lease. If `None`, a random name is used.
    pub identity: Option<String>,
}

pub fn run(settings: &Settings) -> Result<(), Fatal> {
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
    process::run(async |stop| {
        let client = process::cluster::connect(settings.kubeconfig.as_deref()).await?;
        let Some(Lease { namespace, name, identity }) = &settings.lease else {
            return stop.or_failure_of(lead(client, settings)).await;
        };

        let mut lease = LeaseManagerBuilder::new(client.clone(), name)
            .with_namespace(namespace)
            .with_duration(LEASE_SECONDS)
            .with_grace(RENEWAL_SECONDS);
        if let Some(name) = identity {
            lease = lease.with_identity(name);
        }
        let (is_leader, election) =
            lease.build().await.map_err(|cause| format!("cannot use the Lease: {cause}"))?.watch().await;
        let outcome = stop.or_failure_of(lead_when_elected(is_leader, client, settings)).await;
        // The election task releases the Lease once its receiver is dropped.
        let _ = tokio::time::timeout(RELEASE_LIMIT, election).await;
        outcome
    })
}

async fn lead_when_elected(
    mut is_leader: watch::Receiver<bool>,
    client: Client,
    settings: &Settings,
) -> Result<Infallible, Fatal> {
    loop {
        is_leader.wait_for(|is_leader| *is_leader).await?;
        tracing::info!("this replica now leads");
        tokio::select! {
            failure = lead(client.clone(), settings) => return failure,
            lost = is_leader.wait_for(|is_leader| !is_leader) => lost.map(drop)?,
        }
        tracing::info!("another replica now leads");
    }
}

async fn lead(client: Client, settings: &Settings) -> Result<Infallible, Fatal> {
    let mut tasks = Group::default();
    if let Some(linger) = settings.linger {
        tasks.add("the IMEX pools", reconciler::run(client.clone(), settings.driver, linger));
    }
    if let Some(max_nodes) = settings.max_faulty_nodes {
        tasks.add("the evictions", evictions::run(client, settings.driver, max_nodes));
    }
    Err(tasks.run().await)
}
