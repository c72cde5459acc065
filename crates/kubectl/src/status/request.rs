//! What a pending claim asks for, with plain requests and subrequests in one form.

use api::Quantity;
use k8s_openapi::api::resource::v1::{DeviceClaim, DeviceSubRequest};

use super::counters::amount;

pub struct Request {
    /// Each request's alternatives, in order.
    pub requests: Vec<Vec<Alternative>>,
    pub constraints: Vec<Constraint>,
}

/// A subrequest, or a plain request. Its name is as in an allocation: `gpu/large` or `gpu`.
pub struct Alternative {
    pub spec: DeviceSubRequest,
    pub admin_access: bool,
}

pub struct Constraint {
    pub requests: Vec<String>,
    pub attribute: String,
    /// Whether the values must all differ, rather than all be equal.
    pub is_distinct: bool,
}

impl Request {
    pub fn new(devices: DeviceClaim) -> Self {
        let requests = devices.requests.into_iter().flatten().map(|request| {
            let subrequests = request.first_available.into_iter().flatten().map(|spec| Alternative {
                spec: DeviceSubRequest { name: format!("{}/{}", request.name, spec.name), ..spec },
                admin_access: false,
            });
            let plain = request.exactly.map(|exactly| Alternative {
                admin_access: exactly.admin_access == Some(true),
                spec: DeviceSubRequest {
                    name: request.name.clone(),
                    allocation_mode: exactly.allocation_mode,
                    capacity: exactly.capacity,
                    count: exactly.count,
                    device_class_name: exactly.device_class_name,
                    selectors: exactly.selectors,
                    tolerations: exactly.tolerations,
                },
            });
            subrequests.chain(plain).collect()
        });
        let constraints = devices.constraints.into_iter().flatten().filter_map(|constraint| {
            Some(Constraint {
                requests: constraint.requests.unwrap_or_default(),
                is_distinct: constraint.distinct_attribute.is_some(),
                attribute: constraint.match_attribute.or(constraint.distinct_attribute)?,
            })
        });
        Self { requests: requests.collect(), constraints: constraints.collect() }
    }
}

impl Alternative {
    /// The requested amount of each capacity.
    pub fn capacity(&self) -> impl Iterator<Item = (&str, Quantity)> {
        let requests = self.spec.capacity.iter().flat_map(|capacity| capacity.requests.iter().flatten());
        requests.map(|(key, value)| (key.as_str(), amount(&value.0)))
    }
}
