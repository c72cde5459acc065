//! Finds the devices to grant to running containers, which may have been created before their CDI specs had the hook.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use device_cgroup::Device;
use futures::{StreamExt, stream};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, Client, ResourceExt};
use node::specs::domains::GoClaims;
use prepare::Context;

use super::error::Error;
use super::pods::{Container, Pod, Pods, Use};

const READ_LIMIT: Duration = Duration::from_secs(3);
const READS_AT_ONCE: usize = 16;

/// The UIDs of the pods' claims. A pod refers to its claims by name, but records are found by UID: a name can be
/// reused, and a record adopted from the Go driver may have no name.
///
/// The key is the pod's UID and the claim's name. `Ok(None)` means that the claim no longer exists.
#[derive(Default)]
pub struct ClaimUids(BTreeMap<(String, String), Result<Option<String>, String>>);

impl ClaimUids {
    /// Reads each pod's claims from the API server once. A failed read is retried on the next call.
    pub async fn update(&mut self, client: &Client, pods: &Pods) {
        self.0.retain(|(pod, _), answer| answer.is_ok() && pods.contains_key(pod));
        let mut unknown = BTreeMap::new();
        for (uid, pod) in pods {
            let used = pod.containers.iter().flat_map(|container| &container.uses);
            let keys =
                used.map(|used| (uid.clone(), used.claim.clone())).filter(|key| !self.0.contains_key(key));
            unknown.extend(keys.map(|key| (key, pod.namespace.clone())));
        }
        let read = |(key, namespace): ((String, String), String)| async move {
            let answer = read_uid(Api::namespaced(client.clone(), &namespace), &key.1).await;
            (key, answer)
        };
        self.0.extend(
            stream::iter(unknown).map(read).buffer_unordered(READS_AT_ONCE).collect::<Vec<_>>().await,
        );
    }

    /// Returns the devices that the container's hooks would grant it.
    pub fn devices_of(
        &self,
        (pod_uid, pod): (&str, &Pod),
        container: &Container,
        context: &Context,
    ) -> Result<BTreeSet<Device>, Error> {
        let mut devices = BTreeSet::new();
        for used in &container.uses {
            let answer = self.0.get(&(pod_uid.into(), used.claim.clone())).cloned();
            let uid = answer
                .unwrap_or_else(|| Err("it has not been asked for".into()))
                .map_err(|cause| Error::UnknownClaim(format!("{}/{}", pod.namespace, used.claim), cause))?;
            let Some(uid) = uid else { continue };
            devices.extend(domain_channels(context, &uid, used)?);
            // Another driver's claim has no record.
            let Some(record) = context.store.claims.read(&uid)? else { continue };
            for held in record.devices.iter().filter(|held| used.covers(&held.request)) {
                let numbers = prepare::device_numbers(context, &record.uid, held)?;
                if numbers.is_empty() {
                    return Err(Error::UnknownDevice { device: held.name.clone(), claim: record.title() });
                }
                devices.extend(numbers);
            }
        }
        Ok(devices)
    }
}

/// The channels that a container gets from a claim for a ComputeDomain.
fn domain_channels(context: &Context, uid: &str, used: &Use) -> Result<Vec<Device>, Error> {
    let Some(record) = context.domain_claims.record(uid).read()? else {
        return Ok(GoClaims(&context.specs).device_numbers(uid));
    };
    let Some(major) = context.kernel.majors().named("nvidia-caps-imex-channels") else {
        return Ok(Vec::new());
    };
    let own = record.devices.into_iter().filter(|device| used.covers(&device.request));
    Ok(own.flat_map(|device| device.channels).map(|channel| Device::character(major, channel)).collect())
}

async fn read_uid(claims: Api<ResourceClaim>, name: &str) -> Result<Option<String>, String> {
    let answer =
        tokio::time::timeout(READ_LIMIT, claims.get_opt(name)).await.map_err(|_| "no answer in time")?;
    Ok(answer.map_err(|error| error.to_string())?.and_then(|claim| claim.uid()))
}
