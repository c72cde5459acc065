//! Flags of `gpu-dra controller` and of Helm's hooks.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Subcommand};
use model::DriverName;
use process::Fatal;

use super::domains::{ImexMode, SharedDomainOptions};
use super::endpoint::HttpOptions;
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
    /// Keep the ConfigMap from which `status` tells tenants what is free
    #[arg(long, env = "PUBLISH_USAGE")]
    publish_usage: bool,
    /// Serve ComputeDomains
    #[arg(long, env = "COMPUTE_DOMAINS")]
    compute_domains: bool,
    /// The IMEX channels that ComputeDomains get, and that no new pool gets
    #[arg(long, env = "DOMAIN_CHANNELS", default_value = "1536-2047", value_name = "FIRST-LAST", value_parser = band)]
    domain_channels: Range<u32>,
    /// The most of those channels that the ComputeDomains of one namespace get
    #[arg(long, env = "MAX_CHANNELS_PER_NAMESPACE", default_value_t = 384, value_name = "COUNT")]
    max_channels_per_namespace: usize,
    /// Seconds for which a deleted ComputeDomain's channel rests after its last claim
    #[arg(long, env = "CHANNEL_QUARANTINE_TIME", default_value_t = 120, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86400))]
    channel_quarantine_time: u64,
    /// Who runs nvidia-imex
    #[arg(long, env = "IMEX_MODE", default_value = "hostManaged", value_name = "MODE", ignore_case = true)]
    imex_mode: ImexMode,
    /// The most nodes in one clique
    #[arg(long, env = "MAX_NODES_PER_IMEX_DOMAIN", default_value_t = 18, value_name = "COUNT")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1024))]
    max_nodes_per_imex_domain: u32,
    #[command(flatten)]
    shared: SharedDomainOptions,
    #[command(flatten)]
    metrics: HttpOptions,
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
        let usage_namespace = self.publish_usage.then(|| self.shared.namespace.clone());
        let domains = controller::domains::Settings {
            namespace: self.shared.namespace,
            channels: self.compute_domains.then_some(self.domain_channels),
            max_per_namespace: self.max_channels_per_namespace,
            clique_size: (self.imex_mode == ImexMode::DriverManaged)
                .then_some(self.max_nodes_per_imex_domain),
            all_channels_namespaces: self.shared.all_channels_namespaces,
            quarantine: Duration::from_secs(self.channel_quarantine_time),
        };
        controller::run(&controller::Settings {
            domains: Some(domains).filter(|own| own.channels.is_some() || own.clique_size.is_some()),
            usage_namespace,
            metrics: self.metrics.endpoint(),
            driver: DriverName::GPU,
            kubeconfig: self.kubeconfig,
            linger: self.imex_pools.then(|| Duration::from_secs(self.pool_linger_time)),
            max_faulty_nodes: self.evict_pods.then_some(self.max_faulty_nodes),
            lease: self.leader_election_enabled.then_some(lease),
        })
    }
}

/// Channel 0 isolates nothing, because programs without a claim get it. A channel's number has 20 bits.
fn band(text: &str) -> Result<Range<u32>, &'static str> {
    let ends = text
        .split_once('-')
        .and_then(|(first, last)| first.trim().parse().ok().zip(last.trim().parse::<u32>().ok()));
    let ends = ends.filter(|(first, last)| (1..=*last).contains(first) && *last < 1 << 20);
    ends.map(|(first, last)| first..last + 1)
        .ok_or("expected the first and the last channel, from 1 to 1048575, as in 1536-2047")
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
        /// Whether the release serves ComputeDomains
        #[arg(action = ArgAction::Set, default_value_t = false)]
        has_domains: bool,
    },
}

impl HelmHook {
    pub fn run(self) -> Result<(), Fatal> {
        match self {
            Self::CheckShares => controller::check_shares::run(DriverName::GPU),
            Self::Uninstall { name, seconds, has_domains } => controller::uninstall::run(
                DriverName::GPU,
                &name,
                Duration::from_secs(seconds.into()),
                has_domains,
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::band;

    #[test]
    fn a_band_has_both_its_ends_and_never_channel_0() {
        assert_eq!([" 1 - 1 ", "1536-2047"].map(band), [Ok(1..2), Ok(1536..2048)]);
        assert!(
            ["0-5", "6-5", "5", "1-1048576", "1-4294967295", "-1-5"].iter().all(|text| band(text).is_err())
        );
    }
}
