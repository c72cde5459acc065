//! Which devices a request could have, if nothing were in use or broken.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use api::Quantity;
use api::cluster::tolerates;
use k8s_openapi::api::resource::v1::{DeviceCapacity, DeviceTaint};

use crate::selector::{Property, Section, Subject, qualified};
use crate::status::claims::Claims;
use crate::status::cluster::{Cluster, Pool};
use crate::status::counters::{Amounts, amount};
use crate::status::device::Device;
use crate::status::request::Alternative;

/// One alternative of a request, with the devices that match it.
pub struct Matches<'a> {
    pub alternative: &'a Alternative,
    pub by_node: BTreeMap<&'a str, Vec<Candidate<'a>>>,
    /// The matches in pools that belong to no node. Node labels are not read, so these are assumed to serve every node.
    pub anywhere: Vec<Candidate<'a>>,
}

pub struct Candidate<'a> {
    pub pool_name: &'a str,
    pub pool: &'a Pool,
    pub device: &'a Device,
    /// What the request would consume of a shareable device.
    pub share: Amounts,
}

impl<'a> Matches<'a> {
    /// Fails if a selector can't be evaluated for some device.
    pub fn of(alternative: &'a Alternative, claims: &Claims, cluster: &'a Cluster) -> Result<Self, String> {
        let mut matches = Self { alternative, by_node: BTreeMap::new(), anywhere: Vec::new() };
        let mut answers = HashMap::new();
        for ([_, pool_name], pool) in &cluster.pools {
            let mut found = Vec::new();
            for device in &pool.devices {
                let answer = answers
                    .entry(Rc::as_ptr(&device.selectable))
                    .or_insert_with(|| selects(alternative, claims, &device.selectable));
                let is_selected = answer.as_ref().map_err(|cause| {
                    format!(
                        "a selector of request {} fails on {pool_name}/{}: {cause}",
                        alternative.spec.name, device.name
                    )
                })?;
                if *is_selected && let Some(share) = share(alternative, device) {
                    found.push(Candidate { pool_name, pool, device, share });
                }
            }
            match &pool.node {
                Some(node) if !found.is_empty() => matches.by_node.entry(node).or_default().extend(found),
                _ => matches.anywhere.extend(found),
            }
        }
        Ok(matches)
    }

    pub fn all(&self) -> impl Iterator<Item = &Candidate<'a>> {
        self.by_node.values().flatten().chain(&self.anywhere)
    }

    /// The taints that keep the request off a device.
    pub fn blocking_taints(&self, device: &'a Device) -> impl Iterator<Item = &'a DeviceTaint> {
        let tolerations = self.alternative.spec.tolerations.as_deref().unwrap_or_default();
        device
            .blocking_taints()
            .filter(|taint| !tolerations.iter().any(|toleration| tolerates(toleration, taint)))
    }
}

fn selects(alternative: &Alternative, claims: &Claims, device: &Subject) -> Result<bool, String> {
    for (_, selector) in claims.selectors_of(&alternative.spec) {
        if !selector.as_ref()?.selects(device)? {
            return Ok(false);
        }
    }
    Ok(alternative.capacity().all(|(key, wanted)| {
        let capacity = device.get(Section::Capacity, qualified(&device.driver, key));
        matches!(capacity, Some(Property::Quantity(total)) if *total >= wanted)
    }))
}

/// Returns what the request would consume of a device, or `None` if the device's policy refuses the requested amounts.
fn share(alternative: &Alternative, device: &Device) -> Option<Amounts> {
    let driver = &device.selectable.driver;
    let capacities = device.shares.iter().flat_map(|shares| shares.capacity.iter());
    let consumed = capacities.map(|(name, capacity)| {
        let wanted =
            alternative.capacity().find(|(key, _)| qualified(driver, key) == qualified(driver, name));
        Some((name.clone(), consumption(capacity, wanted.map(|(_, amount)| amount))?))
    });
    consumed.collect()
}

/// Rounds a requested amount up to what the policy allows. With no amount, it is the default or else the whole
/// capacity.
fn consumption(capacity: &DeviceCapacity, wanted: Option<Quantity>) -> Option<Quantity> {
    let policy = capacity.request_policy.as_ref();
    let Some(wanted) = wanted else {
        return Some(amount(&policy.and_then(|policy| policy.default.as_ref()).unwrap_or(&capacity.value).0));
    };
    if let Some(values) = policy.and_then(|policy| policy.valid_values.as_ref()) {
        return values.iter().map(|value| amount(&value.0)).filter(|value| *value >= wanted).min();
    }
    let Some(range) = policy.and_then(|policy| policy.valid_range.as_ref()) else { return Some(wanted) };
    let (min, excess) =
        (amount(&range.min.0), wanted.saturating_sub(amount(&range.min.0)).max(Quantity::ZERO));
    let excess = range.step.as_ref().map_or(Some(excess), |step| excess.next_multiple_of(amount(&step.0)))?;
    Some(min.saturating_add(excess))
        .filter(|rounded| range.max.as_ref().is_none_or(|max| *rounded <= amount(&max.0)))
}
