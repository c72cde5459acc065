//! Everything that the command shows, as a pure function of what it read. This is the JSON output's shape.

use std::collections::BTreeSet;

use serde::Serialize;

use super::claims::{Claims, Holder};
use super::cluster::Cluster;
use super::domains::Domain;
use super::fetch::Snapshot;
use super::gpus::{self, Gpu};
use super::pending::{self, Pending};
use super::query::Query;
use super::tally::{self, Tally};
use crate::gpu_driver::DRIVER_NAME;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report<'a> {
    pub models: Vec<Tally<'a>>,
    pub gpus: Vec<Gpu<'a>>,
    /// The nodes that have GPUs by their labels or their claims, but show none, as when the plugin is down.
    pub silent_nodes: Vec<&'a str>,
    pub imex_pools: Vec<ImexPool<'a>>,
    pub compute_domains: Vec<Domain>,
    pub holdings: Vec<Holding<'a>>,
    pub pending: Vec<Pending<'a>>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct ImexPool<'a> {
    pub name: &'a str,
    pub channels: usize,
    pub free: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holding<'a> {
    pub pool: &'a str,
    pub device: &'a str,
    /// False if the driver has withdrawn the device since it was allocated.
    pub published: bool,
    pub profile: Option<&'a str>,
    pub uuid: Option<&'a str>,
    /// The memory of the device, or of the claim's share.
    pub memory_bytes: Option<u64>,
    #[serde(flatten)]
    pub holder: &'a Holder,
}

impl<'a> Report<'a> {
    /// For one node, the snapshot has only that node's pools and the pools that belong to no node.
    pub fn new(
        Snapshot { claims, cluster, nodes, domains, warnings, .. }: &'a Snapshot,
        query: &Query,
    ) -> Self {
        let (node, namespace) = (query.node.as_deref(), query.namespace.as_deref());
        let is_shown = |its: &str| namespace.is_none_or(|namespace| namespace == its);
        let mut report = Self {
            holdings: holdings(claims, cluster, node),
            pending: pending::explain(claims, cluster, is_shown),
            compute_domains: domains.clone(),
            warnings: [&warnings[..], &nodes.warnings].concat(),
            ..Self::default()
        };
        report.holdings.retain(|holding| is_shown(&holding.holder.namespace));

        for ([_, name], pool) in cluster.pools.iter().filter(|([driver, _], _)| driver == DRIVER_NAME) {
            if let Some(node) = &pool.node {
                report.gpus.extend(gpus::of(node, pool));
            } else if node.is_none() {
                let free = pool.devices.iter().filter(|device| gpus::is_open(pool, device)).count();
                report.imex_pools.push(ImexPool { name, channels: pool.devices.len(), free });
            }
            if pool.missing_slices != 0 {
                report.warnings.push(format!(
                    "pool {name} is incomplete, so the scheduler may pass it over; if that lasts, see its plugin's log"
                ));
            }
        }
        nodes.complete(&mut report.gpus);
        let with_claims =
            report.holdings.iter().filter(|own| own.device.starts_with("gpu-")).map(|own| own.pool);
        let mut silent = BTreeSet::from_iter(nodes.labelled.iter().map(String::as_str).chain(with_claims));
        for gpu in &report.gpus {
            silent.remove(gpu.node);
        }
        report.silent_nodes = silent.into_iter().collect();
        report.models =
            tally::by(&report.gpus, claims.usage.is_none(), |gpu| gpu.product.unwrap_or("unknown"));
        if report.gpus.is_empty() {
            let place = node.map_or("the cluster".into(), |node| format!("node {node}"));
            report.warnings.push(format!("{DRIVER_NAME} publishes no GPU in {place}; see the plugin's log"));
        }
        report
    }
}

fn holdings<'a>(claims: &'a Claims, cluster: &'a Cluster, node: Option<&str>) -> Vec<Holding<'a>> {
    let mut holdings = Vec::new();
    for ([driver, pool, name], holders) in &claims.holders {
        // A node's pool has the node's name.
        if driver != DRIVER_NAME || node.is_some_and(|node| node != pool) {
            continue;
        }
        let device = cluster.pools.get(&[driver.clone(), pool.clone()]).and_then(|pool| pool.device(name));
        holdings.extend(holders.iter().map(|holder| {
            Holding {
                pool,
                device: name,
                published: device.is_some(),
                profile: device.and_then(|device| device.profile.as_deref()),
                uuid: holder.uuid.as_deref().or(device.and_then(|device| device.uuid.as_deref())),
                memory_bytes: match &holder.share_id {
                    Some(_) => holder
                        .consumed_capacity
                        .get("memory")
                        .and_then(|share| share.units())
                        .filter(|bytes| *bytes > 0),
                    None => device.and_then(|device| device.memory_bytes).filter(|_| !holder.admin_access),
                },
                holder,
            }
        }));
    }
    holdings.sort_by_key(|it| (it.pool, it.device, &it.holder.namespace, &it.holder.claim));
    holdings
}
