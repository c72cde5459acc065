//! A pool as its one ResourceSlice. The slices are also the controller's only memory.

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm};
use k8s_openapi::api::resource::v1::{
    Device, DeviceAttribute, ResourcePool, ResourceSlice, ResourceSliceSpec,
};
use model::imex;

use super::pools::{Offer, RANGE_SIZE, domain_of};

const DRIVER_NAME: &str = model::DriverName::GPU.0;

/// Named by its domain and range, so that not even two leaders at once can give one range to two cliques.
pub fn name(pool: &str, range: u32) -> String {
    format!("{}-imex-{range}.{DRIVER_NAME}", domain_of(pool))
}

/// The pool and the range that a stored slice stands for, if it has channels.
pub fn range_of(slice: &ResourceSlice) -> Option<(String, u32)> {
    let channel = imex::channel_of(&slice.spec.devices.as_ref()?.first()?.name)?;
    Some((slice.spec.pool.name.clone(), channel / RANGE_SIZE))
}

pub fn spec(pool: &str, offer: &Offer, generation: i64) -> ResourceSliceSpec {
    let requirements = offer.nodes.iter().map(|(key, operator, values)| NodeSelectorRequirement {
        key: (*key).into(),
        operator: (*operator).into(),
        values: Some(values.clone()).filter(|values| !values.is_empty()),
    });
    let term = NodeSelectorTerm { match_expressions: Some(requirements.collect()), match_fields: None };
    ResourceSliceSpec {
        driver: DRIVER_NAME.into(),
        pool: ResourcePool { name: pool.into(), generation, resource_slice_count: 1 },
        node_selector: Some(NodeSelector { node_selector_terms: vec![term] }),
        devices: Some(offer.channels.clone().map(device).collect()),
        ..Default::default()
    }
}

fn device(channel: u32) -> Device {
    let attributes = [
        ("type".into(), DeviceAttribute { string: Some("imex-channel".into()), ..Default::default() }),
        ("channel".into(), DeviceAttribute { int: Some(channel.into()), ..Default::default() }),
    ];
    Device { name: imex::device_name(channel), attributes: Some(attributes.into()), ..Default::default() }
}
