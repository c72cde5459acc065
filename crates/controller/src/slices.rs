//! Converts between a clique's pool and its one ResourceSlice. The controller stores no other state.

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm};
use k8s_openapi::api::resource::v1::{Device, ResourceSlice};
use kubelet_plugin::Pool;
use model::{DriverName, imex};

use super::pools::{PoolSpec, RANGE_SIZE, domain_of};

/// A slice is named after its domain and range, so that even two simultaneous leaders can't give one range to
/// two cliques: the second create fails.
fn name(driver: DriverName, pool: &str, range: u32) -> String {
    format!("{}-imex-{range}.{driver}", domain_of(pool))
}

/// A stored slice's pool and range. `None` if the slice has no IMEX channels.
pub fn range_of(slice: &ResourceSlice) -> Option<(String, u32)> {
    let channel = imex::channel_of(&slice.spec.devices.as_ref()?.first()?.name)?;
    Some((slice.spec.pool.name.clone(), channel / RANGE_SIZE))
}

/// What to publish for a clique.
pub fn pool(driver: DriverName, pool_name: &str, range: u32, spec: &PoolSpec) -> Pool {
    let requirements = spec.nodes.iter().map(|(key, operator, values)| NodeSelectorRequirement {
        key: (*key).into(),
        operator: (*operator).into(),
        values: Some(values.clone()).filter(|values| !values.is_empty()),
    });
    let term = NodeSelectorTerm { match_expressions: Some(requirements.collect()), match_fields: None };
    Pool::new(spec.channels.clone().map(device).collect())
        .with_node_selector(NodeSelector { node_selector_terms: vec![term] })
        .with_slice_name(name(driver, pool_name, range))
}

fn device(channel: u32) -> Device {
    Device {
        name: imex::device_name(channel),
        attributes: Some(imex::attributes(channel)),
        ..Default::default()
    }
}
