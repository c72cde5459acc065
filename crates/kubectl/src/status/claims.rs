//! The devices that claims hold, the requests of pending claims, and the DeviceClasses that they name.

use std::collections::{HashMap, HashSet};

use api::cluster::usage::Usage;
use k8s_openapi::api::resource::v1::{
    DeviceClaim, DeviceClass, DeviceRequestAllocationResult, DeviceSelector, DeviceSubRequest, ResourceClaim,
    ResourceClaimStatus,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::{Deserialize, Serialize};

use super::counters::{Amounts, amount};
use super::request::{Alternative, Request};
use crate::selector::Selector;

#[derive(Default)]
pub struct Claims {
    /// By driver, pool and device.
    pub holders: HashMap<[String; 3], Vec<Holder>>,
    /// What all claims have taken. It is set for a tenant, who has only their own `holders`.
    pub usage: Option<Usage>,
    /// The namespace and name of the claims that are not allocated, grouped by what they ask for.
    pub pending: HashMap<String, (Request, Vec<[String; 2]>)>,
    classes: HashMap<String, Vec<DeviceSelector>>,
    /// Every expression that a pending claim depends on, by its text.
    selectors: HashMap<String, Result<Selector, String>>,
}

/// One claim's use of one device.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Holder {
    pub namespace: String,
    pub claim: String,
    pub request: String,
    pub pods: Vec<String>,
    pub admin_access: bool,
    #[serde(rename = "shareID")]
    pub share_id: Option<String>,
    pub consumed_capacity: Amounts,
    /// When the claim was allocated, or else created.
    pub since: Option<Time>,
    pub memory_used_bytes: Option<u64>,
    pub idle_since: Option<Time>,
    /// The UUID from the claim's status. For an on-demand partition, that is the only source.
    #[serde(skip)]
    pub uuid: Option<String>,
}

impl Claims {
    /// All classes must be added before any claim.
    pub fn add_class(&mut self, class: DeviceClass) {
        self.classes
            .insert(class.metadata.name.unwrap_or_default(), class.spec.selectors.unwrap_or_default());
    }

    pub fn add(&mut self, claim: ResourceClaim) {
        let name = [claim.metadata.namespace, claim.metadata.name].map(Option::unwrap_or_default);
        let status = claim.status.unwrap_or_default();
        if let Some(allocation) = &status.allocation {
            let since = allocation.allocation_timestamp.clone().or(claim.metadata.creation_timestamp);
            for result in allocation.devices.iter().flat_map(|devices| devices.results.iter().flatten()) {
                let device = [&result.driver, &result.pool, &result.device].map(String::clone);
                self.holders.entry(device).or_default().push(Holder::new(
                    name.clone(),
                    since.clone(),
                    result,
                    &status,
                ));
            }
        } else if claim.metadata.deletion_timestamp.is_none() {
            self.add_pending(name, claim.spec.devices.unwrap_or_default());
        }
    }

    fn add_pending(&mut self, name: [String; 2], devices: DeviceClaim) {
        let key = format!("{:?}", (&devices.requests, &devices.constraints));
        let request = Request::new(devices);
        for alternative in request.requests.iter().flatten() {
            for source in sources(&self.classes, &alternative.spec) {
                self.selectors.entry(source.into()).or_insert_with(|| Selector::parse(source));
            }
        }
        self.pending.entry(key).or_insert((request, Vec::new())).1.push(name);
    }

    pub fn has_class(&self, name: &str) -> bool {
        self.classes.contains_key(name)
    }

    /// The text and the parsed form of a request's selectors, with its class's first.
    pub fn selectors_of<'a>(
        &'a self,
        request: &'a DeviceSubRequest,
    ) -> impl Iterator<Item = (&'a String, &'a Result<Selector, String>)> {
        sources(&self.classes, request).filter_map(|source| self.selectors.get_key_value(source))
    }

    /// The attribute and capacity names, without domains, that decide whether a device matches a pending request.
    pub fn selected_names(&self) -> HashSet<&str> {
        let alternatives = self.pending.values().flat_map(|(request, _)| request.requests.iter().flatten());
        let capacities = alternatives.flat_map(Alternative::capacity).map(|(key, _)| bare(key));
        self.selectors.values().flatten().flat_map(Selector::words).chain(capacities).collect()
    }

    /// The names, without domains, of the attributes in pending claims' constraints.
    pub fn constrained_names(&self) -> HashSet<&str> {
        self.pending
            .values()
            .flat_map(|(request, _)| &request.constraints)
            .map(|it| bare(&it.attribute))
            .collect()
    }
}

fn bare(key: &str) -> &str {
    key.split_once('/').map_or(key, |(_, name)| name)
}

fn sources<'a>(
    classes: &'a HashMap<String, Vec<DeviceSelector>>,
    request: &'a DeviceSubRequest,
) -> impl Iterator<Item = &'a str> {
    let selectors = classes.get(&request.device_class_name).into_iter().chain(&request.selectors).flatten();
    // A selector that is not CEL becomes an empty expression, which fails. Skipping it would give a wrong answer.
    selectors.map(|selector| selector.cel.as_ref().map_or("", |cel| &cel.expression))
}

impl Holder {
    fn new(
        [namespace, claim]: [String; 2],
        since: Option<Time>,
        result: &DeviceRequestAllocationResult,
        status: &ResourceClaimStatus,
    ) -> Self {
        let reported = status.devices.iter().flatten().find(|it| {
            (&it.driver, &it.pool, &it.device, &it.share_id)
                == (&result.driver, &result.pool, &result.device, &result.share_id)
        });
        let users = status.reserved_for.iter().flatten().map(|user| match user.resource.as_str() {
            "pods" => user.name.clone(),
            resource => format!("{resource}/{}", user.name),
        });
        let data = |name| reported.and_then(|device| device.data.as_ref()?.0.get(name));
        let consumed = result.consumed_capacity.iter().flatten();
        Self {
            namespace,
            claim,
            request: result.request.clone(),
            pods: users.collect(),
            admin_access: result.admin_access == Some(true),
            share_id: result.share_id.clone(),
            consumed_capacity: consumed.map(|(name, value)| (name.clone(), amount(&value.0))).collect(),
            uuid: data("uuid").and_then(|uuid| uuid.as_str().map(String::from)),
            since,
            memory_used_bytes: data("memoryUsedMiB").and_then(|mib| mib.as_u64()?.checked_mul(1 << 20)),
            idle_since: data("idleSince").and_then(|time| Time::deserialize(time).ok()),
        }
    }
}
