//! Everything that the command shows, as a pure function of what it read. This is the JSON output's shape.

use serde::Serialize;

use super::claims::{Claims, Holder};
use super::cluster::Cluster;
use super::domains::Domain;
use super::gpus::{self, Gpu};
use super::pending::{self, Pending};
use crate::gpu_driver::DRIVER_NAME;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report<'a> {
    pub gpus: Vec<Gpu<'a>>,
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
pub struct Holding<'a> {
    pub pool: &'a str,
    pub device: &'a str,
    /// False if the driver has withdrawn the device since it was allocated.
    pub published: bool,
    pub profile: Option<&'a str>,
    pub uuid: Option<&'a str>,
    #[serde(flatten)]
    pub holder: &'a Holder,
}

impl<'a> Report<'a> {
    /// If `node` is given, `cluster` has only that node's pools and the pools that belong to no node.
    pub fn new(
        claims: &'a Claims,
        cluster: &'a Cluster,
        node: Option<&str>,
        namespace: Option<&str>,
    ) -> Self {
        let is_shown = |its: &str| namespace.is_none_or(|namespace| namespace == its);
        let mut report = Self {
            holdings: holdings(claims, cluster, node),
            pending: pending::explain(claims, cluster, is_shown),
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
        holdings.extend(holders.iter().map(|holder| Holding {
            pool,
            device: name,
            published: device.is_some(),
            profile: device.and_then(|device| device.profile.as_deref()),
            uuid: holder.uuid.as_deref().or(device.and_then(|device| device.uuid.as_deref())),
            holder,
        }));
    }
    holdings.sort_by_key(|it| (it.pool, it.device, &it.holder.namespace, &it.holder.claim));
    holdings
}
