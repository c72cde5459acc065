//! Reading the claim that the kubelet asks about, and writing its devices' status.

use std::time::Duration;

use k8s_openapi::api::resource::v1::{DeviceAllocationResult, DeviceRequestAllocationResult, ResourceClaim};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{ClaimRef, DeviceStatus, describe, device_status};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Why a claim's allocation is not to be had.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClaimError {
    /// The API server has no claim of that name.
    #[error("the claim does not exist; create it, or delete the pod")]
    Missing,
    /// The name belongs to another claim now.
    #[error("the claim was deleted and recreated with UID {0}; recreate the pod")]
    Recreated(String),
    /// The scheduler has given it no devices.
    #[error("the claim is not allocated; let the scheduler place the pod, without setting its nodeName")]
    Unallocated,
    /// The API server answered with a refusal.
    #[error("the API server refused to show the claim: {0}; check the plugin's RBAC")]
    Refused(String),
    /// The API server did not answer. This says nothing about the claim.
    #[error("cannot reach the API server to read the claim: {0}; the kubelet will try again")]
    Unreachable(String),
}

/// What the scheduler has given a claim.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    /// Its devices and configs, every driver's.
    pub devices: DeviceAllocationResult,
    /// The pods that it is reserved for now. They are in its namespace, and may be on other nodes.
    pub pods: Vec<PodRef>,
}

/// A pod that uses a claim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodRef {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
}

/// Reads claims from the API server itself, since a cache may not have the allocation yet.
#[derive(Clone)]
pub struct Claims {
    client: Client,
    timeout: Duration,
}

impl Claims {
    /// Faults that pass within `patience` are ridden out, because the kubelet's retry takes a minute.
    pub fn new(client: Client, timeout: Duration) -> Self {
        Self { client, timeout }
    }

    /// Checks that the name still stands for this claim, and reads its allocation.
    pub async fn allocation(&self, claim: &ClaimRef) -> Result<Allocation, ClaimError> {
        let found = self.read(claim).await?;
        let uid = found.metadata.uid.unwrap_or_default();
        if uid != claim.uid {
            return Err(ClaimError::Recreated(uid));
        }
        let status = found.status.unwrap_or_default();
        let pods = status.reserved_for.into_iter().flatten().filter(|user| user.resource == "pods");
        Ok(Allocation {
            devices: status.allocation.ok_or(ClaimError::Unallocated)?.devices.unwrap_or_default(),
            pods: pods.map(|pod| PodRef { name: pod.name, uid: pod.uid }).collect(),
        })
    }

    /// Makes these the driver's entries in the claim's `status.devices`. It tries once, and a conflict
    /// with another writer counts as [`ClaimError::Unreachable`].
    pub async fn set_device_status(
        &self,
        claim: &ClaimRef,
        driver: &str,
        devices: Vec<DeviceStatus>,
    ) -> Result<(), ClaimError> {
        let written =
            tokio::time::timeout(self.timeout, device_status::write(&self.client, claim, driver, devices));
        written.await.unwrap_or_else(|_| Err(ClaimError::Unreachable("no answer in time".into())))
    }

    /// The devices of one pool that any claim has been given, each with that claim's name.
    ///
    /// The API server can't select claims by node, so this reads them all. Use it sparingly.
    pub async fn allocated_in(&self, driver: &str, pool: &str) -> Result<Vec<(String, String)>, String> {
        self.collect(|claim| {
            let name = format!("{}/{}", claim.namespace().unwrap_or_default(), claim.name_any());
            let ours = results_of(claim).filter(|result| result.driver == driver && result.pool == pool);
            ours.map(|result| (result.device.clone(), name.clone())).collect()
        })
        .await
    }

    /// The namespace and name of each pod, or other user, of a claim with a wanted device. It reads
    /// all claims too.
    pub async fn users_of(
        &self,
        is_wanted: impl Fn(&DeviceRequestAllocationResult) -> bool,
    ) -> Result<Vec<String>, String> {
        self.collect(|claim| {
            let is_ours = results_of(claim).any(&is_wanted);
            let users =
                claim.status.iter().filter(|_| is_ours).flat_map(|status| &status.reserved_for).flatten();
            users.map(|user| format!("{}/{}", claim.namespace().unwrap_or_default(), user.name)).collect()
        })
        .await
    }

    async fn collect<T>(&self, extract: impl Fn(&ResourceClaim) -> Vec<T>) -> Result<Vec<T>, String> {
        let (api, mut page, mut found) =
            (Api::<ResourceClaim>::all(self.client.clone()), ListParams::default().limit(500), Vec::new());
        loop {
            let answer =
                tokio::time::timeout(self.timeout, api.list(&page)).await.map_err(|_| "no answer in time")?;
            let list = answer.map_err(|error| describe(&error))?;
            found.extend(list.items.iter().flat_map(&extract));
            page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(found);
            }
        }
    }

    async fn read(&self, claim: &ClaimRef) -> Result<ResourceClaim, ClaimError> {
        let api = Api::<ResourceClaim>::namespaced(self.client.clone(), &claim.namespace);
        let deadline = Instant::now() + self.timeout;
        let (mut pause, mut cause) = (FIRST_PAUSE, format!("no answer within {:?}", self.timeout));
        while Instant::now() < deadline {
            // Half the time at most, so that one dead connection leaves room for a fresh one.
            match timeout_at(deadline.min(Instant::now() + self.timeout / 2), api.get(&claim.name)).await {
                Ok(Ok(found)) => return Ok(found),
                Ok(Err(kube::Error::Api(status))) if is_absence_of(claim, &status) => {
                    return Err(ClaimError::Missing);
                }
                Ok(Err(kube::Error::Api(status))) if status.code == 403 => {
                    return Err(ClaimError::Refused(status.message));
                }
                Ok(Err(error)) => cause = describe(&error),
                Err(_) => {}
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        Err(ClaimError::Unreachable(cause))
    }
}

fn results_of(claim: &ResourceClaim) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
    let allocation = claim.status.iter().flat_map(|status| &status.allocation);
    allocation.flat_map(|allocation| &allocation.devices).flat_map(|devices| &devices.results).flatten()
}

/// A proxy, or a server that is not serving this API yet, says 404 too, but names no claim.
fn is_absence_of(claim: &ClaimRef, status: &kube::core::Status) -> bool {
    status.code == 404 && status.details.as_ref().is_some_and(|about| about.name == claim.name)
}
