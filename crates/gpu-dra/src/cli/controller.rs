//! Flags of `gpu-dra controller`.

use std::path::PathBuf;

use clap::{ArgAction, Args};

use super::logging::Logging;

#[derive(Args, Debug)]
pub struct ControllerOptions {
    /// A kubeconfig file [default: $KUBECONFIG, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Take turns with other replicas, through a Lease
    #[arg(long, env = "LEADER_ELECTION_ENABLED", action = ArgAction::Set, num_args = 0..=1, value_name = "BOOL")]
    #[arg(default_value_t = false, default_missing_value = "true")]
    pub leader_election_enabled: bool,
    /// The Lease's name
    #[arg(
        long,
        env = "LEADER_ELECTION_LEASE_LOCK_NAME",
        default_value = "gpu-dra-controller",
        value_name = "NAME"
    )]
    pub leader_election_lease_lock_name: String,
    /// The Lease's namespace
    #[arg(
        long,
        env = "LEADER_ELECTION_LEASE_LOCK_NAMESPACE",
        default_value = "default",
        value_name = "NAME"
    )]
    pub leader_election_lease_lock_namespace: String,
    /// This replica's name in the Lease [default: a random one]
    #[arg(long, env = "POD_NAME", value_name = "NAME")]
    pub pod_name: Option<String>,
    /// Seconds for which a pool outlasts its last node and its last claim
    #[arg(long, env = "POOL_LINGER_TIME", default_value_t = 60, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86400))]
    pub pool_linger_time: u64,
    #[command(flatten)]
    pub logging: Logging,
}
