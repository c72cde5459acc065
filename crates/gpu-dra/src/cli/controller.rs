//! Flags of `gpu-dra controller` and of Helm's hooks.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Subcommand};
use model::DriverName;
use process::Fatal;

use super::logging::Logging;

#[derive(Args, Debug)]
pub struct ControllerOptions {
    /// A kubeconfig file [default: $KUBECONFIG, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Elect one leader among the replicas, through a Lease
    #[arg(long, env = "LEADER_ELECTION_ENABLED", action = ArgAction::Set, num_args = 0..=1, value_name = "BOOL")]
    #[arg(default_value_t = false, default_missing_value = "true")]
    leader_election_enabled: bool,
    /// The Lease's name
    #[arg(
        long,
        env = "LEADER_ELECTION_LEASE_LOCK_NAME",
        default_value = "gpu-dra-controller",
        value_name = "NAME"
    )]
    leader_election_lease_lock_name: String,
    /// The Lease's namespace
    #[arg(
        long,
        env = "LEADER_ELECTION_LEASE_LOCK_NAMESPACE",
        default_value = "default",
        value_name = "NAME"
    )]
    leader_election_lease_lock_namespace: String,
    /// This replica's name in the Lease [default: a random one]
    #[arg(long, env = "POD_NAME", value_name = "NAME")]
    pod_name: Option<String>,
    /// Seconds for which a pool outlasts its last node and its last claim
    #[arg(long, env = "POOL_LINGER_TIME", default_value_t = 60, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86400))]
    pool_linger_time: u64,
    /// Publish a pool of IMEX channels for each NVLink clique
    #[arg(long, env = "IMEX_POOLS", action = ArgAction::Set, default_value_t = true, value_name = "BOOL")]
    imex_pools: bool,
    /// Evict the pods on faulty GPUs, for plugins that have --repair evict
    #[arg(long, env = "EVICT_PODS")]
    evict_pods: bool,
    /// Evict no pod if GPUs fail on more nodes than this within ten minutes
    #[arg(long, env = "MAX_FAULTY_NODES", default_value_t = 5, value_name = "COUNT")]
    max_faulty_nodes: usize,
    #[command(flatten)]
    logging: Logging,
}

impl ControllerOptions {
    pub fn run(self) -> Result<(), Fatal> {
        self.logging.start();
        let lease = controller::Lease {
            namespace: self.leader_election_lease_lock_namespace,
            name: self.leader_election_lease_lock_name,
            identity: self.pod_name,
        };
        controller::run(&controller::Settings {
            driver: DriverName::GPU,
            kubeconfig: self.kubeconfig,
            linger: self.imex_pools.then(|| Duration::from_secs(self.pool_linger_time)),
            max_faulty_nodes: self.evict_pods.then_some(self.max_faulty_nodes),
            lease: self.leader_election_enabled.then_some(lease),
        })
    }
}

#[derive(Subcommand)]
pub enum HelmHook {
    /// Fails if the cluster would give a whole device to a request for part of one
    CheckShares,
    /// Cleans up the nodes and the cluster
    Uninstall {
        /// What the names of the release's objects start with
        name: String,
        /// How long the nodes have
        seconds: u16,
    },
}

impl HelmHook {
    pub fn run(self) -> Result<(), Fatal> {
        match self {
            Self::CheckShares => controller::check_shares::run(DriverName::GPU),
            Self::Uninstall { name, seconds } => {
                controller::uninstall::run(DriverName::GPU, &name, Duration::from_secs(seconds.into()))
            }
        }
    }
}
