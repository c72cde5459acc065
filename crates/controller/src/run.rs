//! `gpu-dra controller`: publishes a pool of IMEX channels for each NVLink clique, serves ComputeDomains, and
//! evicts pods from faulty GPUs.

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use kube::Client;
use kube_lease_manager::LeaseManagerBuilder;
use model::DriverName;
use process::Fatal;
use process::http::Endpoint;
use process::supervisor::Group;
use tokio::sync::watch;

use crate::domains::Counts;
use crate::{domains, evictions, reconciler, usage};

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
    /// `None` if there are neither ComputeDomains nor daemons of gpu-dra's own.
    pub domains: Option<domains::Settings>,
    /// The namespace of the ConfigMap that tells tenants what is free. `None` if there is none.
    pub usage_namespace: Option<String>,
    /// The metrics' address and path.
    pub metrics: Option<(Endpoint, String)>,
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
        let counts = watch::Sender::new(None);
        if let Some((endpoint, path)) = &settings.metrics {
            let counts = counts.subscribe();
            process::http::serve_metrics(*endpoint, path, move |registry| {
                Counts::register(&counts, registry)
            })
            .await?;
        }
        let Some(Lease { namespace, name, identity }) = &settings.lease else {
            return stop.or_failure_of(lead(client, settings, &counts)).await;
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
        let outcome = stop.or_failure_of(lead_when_elected(is_leader, client, settings, &counts)).await;
        // The election task releases the Lease once its receiver is dropped.
        let _ = tokio::time::timeout(RELEASE_LIMIT, election).await;
        outcome
    })
}

async fn lead_when_elected(
    mut is_leader: watch::Receiver<bool>,
    client: Client,
    settings: &Settings,
    counts: &watch::Sender<Option<Counts>>,
) -> Result<Infallible, Fatal> {
    loop {
        is_leader.wait_for(|is_leader| *is_leader).await?;
        tracing::info!("this replica now leads");
        tokio::select! {
            failure = lead(client.clone(), settings, counts) => return failure,
            lost = is_leader.wait_for(|is_leader| !is_leader) => lost.map(drop)?,
        }
        counts.send_replace(None);
        tracing::info!("another replica now leads");
    }
}

async fn lead(
    client: Client,
    settings: &Settings,
    counts: &watch::Sender<Option<Counts>>,
) -> Result<Infallible, Fatal> {
    let mut tasks = Group::default();
    if let Some(linger) = settings.linger {
        let reserved = domains::Reserved::watch(&client, settings.domains.as_ref());
        tasks.add("the IMEX pools", reconciler::run(client.clone(), settings.driver, linger, reserved));
    }
    if let Some(domains) = &settings.domains {
        tasks.add("the ComputeDomains", domains::run(client.clone(), domains, counts));
    }
    if let Some(namespace) = &settings.usage_namespace {
        tasks.add("the usage for tenants", usage::run(client.clone(), namespace));
    }
    if let Some(max_nodes) = settings.max_faulty_nodes {
        tasks.add("the evictions", evictions::run(client, settings.driver, max_nodes));
    }
    Err(tasks.run().await)
}
