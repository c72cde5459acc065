//! `gpu-dra controller`: publishes a pool of IMEX channels for each NVLink clique.

mod pools;
mod reconciler;
mod slices;

use std::convert::Infallible;
use std::time::Duration;

use kube::Client;
use kube_lease_manager::LeaseManagerBuilder;
use tokio::sync::watch;

use crate::cli::ControllerOptions;
use crate::{Fatal, runtime};

const LEASE_SECONDS: u64 = 15;
/// How long before it expires the Lease is renewed.
const RENEWAL_SECONDS: u64 = 5;
const RELEASE_LIMIT: Duration = Duration::from_secs(5);

pub fn run(options: ControllerOptions) -> Result<(), Fatal> {
    options.logging.start();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
    runtime::run(async |stop| {
        let client = runtime::connect(options.kubeconfig.as_deref()).await?;
        let linger = Duration::from_secs(options.pool_linger_time);
        if !options.leader_election_enabled {
            return stop.or_failure_of(reconciler::run(client, linger)).await;
        }

        let mut lease = LeaseManagerBuilder::new(client.clone(), &options.leader_election_lease_lock_name)
            .with_namespace(&options.leader_election_lease_lock_namespace)
            .with_duration(LEASE_SECONDS)
            .with_grace(RENEWAL_SECONDS);
        if let Some(name) = &options.pod_name {
            lease = lease.with_identity(name);
        }
        let (is_leader, election) =
            lease.build().await.map_err(|cause| format!("cannot use the Lease: {cause}"))?.watch().await;
        let outcome = stop.or_failure_of(lead_when_elected(is_leader, client, linger)).await;
        // The election task releases the Lease once its receiver is dropped.
        let _ = tokio::time::timeout(RELEASE_LIMIT, election).await;
        outcome
    })
}

async fn lead_when_elected(
    mut is_leader: watch::Receiver<bool>,
    client: Client,
    linger: Duration,
) -> Result<Infallible, Fatal> {
    loop {
        is_leader.wait_for(|is_leader| *is_leader).await?;
        tracing::info!("this replica now leads");
        tokio::select! {
            failure = reconciler::run(client.clone(), linger) => return failure,
            lost = is_leader.wait_for(|is_leader| !is_leader) => lost.map(drop)?,
        }
        tracing::info!("another replica now leads");
    }
}
