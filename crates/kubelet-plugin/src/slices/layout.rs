//! How a pool is cut into slices.

use k8s_openapi::api::resource::v1::{Device, ResourcePool, ResourceSliceSpec};
use sha2::{Digest, Sha256};

const MAX_DEVICES: usize = 128;
const MAX_NAME_BYTES: usize = 253;

/// All that a driver offers on one node.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Pool {
    /// In the order in which the scheduler should try them.
    pub devices: Vec<Device>,
}

impl Pool {
    /// A pool of independent devices.
    pub fn new(devices: Vec<Device>) -> Self {
        Self { devices }
    }

    /// The slices by name, at generation 0. An empty pool has one, which shows that the driver runs.
    pub(super) fn slices(&self, driver: &str, node: &str) -> Vec<(String, ResourceSliceSpec)> {
        let mut groups: Vec<_> =
            self.devices.chunks(MAX_DEVICES).map(|devices| Some(devices.to_vec())).collect();
        groups.resize(groups.len().max(1), None);
        let pool =
            ResourcePool { name: node.into(), generation: 0, resource_slice_count: groups.len() as i64 };
        let spec = |devices| ResourceSliceSpec {
            driver: driver.into(),
            node_name: Some(node.into()),
            pool: pool.clone(),
            devices,
            ..Default::default()
        };
        groups
            .into_iter()
            .enumerate()
            .map(|(index, devices)| (slice_name(index, driver, node), spec(devices)))
            .collect()
    }
}

/// Fixed names can't be created twice, and the scheduler tries slices in the order of their names.
fn slice_name(index: usize, driver: &str, node: &str) -> String {
    let name = format!("{index:05x}-{driver}-{node}");
    if name.len() <= MAX_NAME_BYTES {
        name
    } else {
        format!("{index:05x}-{driver}-{:x}", Sha256::digest(node))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_is_cut_at_the_device_limit() {
        let sizes = |count| -> Vec<_> {
            let slices = Pool::new(vec![Device::default(); count]).slices("d.example", "node");
            slices
                .iter()
                .map(|(_, s)| (s.devices.as_ref().map(Vec::len), s.pool.resource_slice_count))
                .collect()
        };
        assert_eq!(sizes(0), [(None, 1)]);
        assert_eq!(sizes(128), [(Some(128), 1)]);
        assert_eq!(sizes(129), [(Some(128), 2), (Some(1), 2)]);
    }

    #[test]
    fn the_longest_node_names_give_valid_distinct_slice_names() {
        let [a, b] = ["a", "b"].map(|end| slice_name(0, "d.example", &format!("{}{end}", "n".repeat(252))));
        assert!(a != b && a.len() <= MAX_NAME_BYTES);
    }
}
