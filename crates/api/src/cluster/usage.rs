//! The ConfigMap in which the controller says which devices are allocated, without saying to whom. Tenants need it
//! to tell what is free, because they can't read each other's claims.

use std::collections::BTreeMap;
use std::io::{self, Read};

use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize};

use crate::Quantity;

pub const CONFIG_MAP: &str = "gpu-dra-usage";
/// The key in `binaryData`. Compression keeps 5,000 nodes with MIG far below a ConfigMap's 1 MiB.
pub const KEY: &str = "usage.json.gz";
/// The annotation of a DeviceClass that has the ConfigMap's namespace. No tenant can write a class.
pub const NAMESPACE_ANNOTATION: &str = "gpu.nvidia.com/usage-namespace";
/// The controller writes at least this often.
pub const RENEWAL_SECONDS: u64 = 60;
const MAX_BYTES: u64 = 64 << 20;

/// The sum of a device's shares, or `None` if one claim has all of the device.
pub type Taken = Option<BTreeMap<String, Quantity>>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub renewed: Time,
    /// By driver, pool and device.
    pub drivers: BTreeMap<String, BTreeMap<String, BTreeMap<String, Taken>>>,
}

impl Usage {
    pub fn of<'a>(results: impl Iterator<Item = &'a DeviceRequestAllocationResult>, renewed: Time) -> Self {
        let mut usage = Self { renewed, drivers: BTreeMap::new() };
        for result in results.filter(|result| result.admin_access != Some(true)) {
            let pool = usage
                .drivers
                .entry(result.driver.clone())
                .or_default()
                .entry(result.pool.clone())
                .or_default();
            let taken = pool.entry(result.device.clone()).or_insert(Some(BTreeMap::new()));
            taken.take_if(|_| result.share_id.is_none());
            let Some(sums) = taken else { continue };
            for (name, amount) in result.consumed_capacity.iter().flatten() {
                let sum = sums.entry(name.clone()).or_default();
                *sum = sum.saturating_add(amount.0.parse().unwrap_or(i64::MAX.into()));
            }
        }
        usage
    }

    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        GzEncoder::new(&serde_json::to_vec(self)?[..], Compression::default()).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        Ok(serde_json::from_str(&io::read_to_string(GzDecoder::new(bytes).take(MAX_BYTES))?)?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn shares_add_up_and_a_large_cluster_fits_into_a_config_map() {
        let result = |pool: &str, device: &str, more: serde_json::Value| {
            let mut result = json!({"request": "secret", "driver": "d", "pool": pool, "device": device});
            result.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
            from_value::<DeviceRequestAllocationResult>(result).unwrap()
        };
        let share = json!({"shareID": "a", "consumedCapacity": {"memory": "1Gi"}});
        let mut results = vec![
            result("p", "shared", share.clone()),
            result("p", "shared", share),
            result("p", "watched", json!({"adminAccess": true})),
        ];
        let partition = |n| {
            result(&format!("node-{}", n / 56), &format!("gpu-{}-mig-1g10gb-19-{}", n % 8, n % 7), json!({}))
        };
        results.extend((0..5000 * 56).map(partition));
        let usage = Usage::of(results.iter(), from_value(json!("2026-01-01T00:00:00Z")).unwrap());
        assert_eq!(json!(usage.drivers["d"]["p"]), json!({"shared": {"memory": "2Gi"}}));
        let bytes = usage.encode().unwrap();
        assert!(bytes.len() < 1 << 19 && Usage::decode(&bytes).unwrap() == usage);
    }
}
