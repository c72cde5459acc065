//! Reads the claim that the kubelet asks about, and writes the status of its devices.

use std::time::Duration;

use backon::BackoffBuilder;
use k8s_openapi::api::resource::v1::{DeviceAllocationResult, DeviceRequestAllocationResult, ResourceClaim};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep, timeout_at};

use crate::backoff;
use crate::claim_error::ClaimError;
use crate::claim_ref::ClaimRef;
use crate::describe;
use crate::device_status::{self, DeviceStatus};
use crate::request::{RequestError, Step};

const POD_CLAIM_NAME: &str = "resource.kubernetes.io/pod-claim-name";
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// What the scheduler has given a claim.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    /// The allocated devices and their configs, including those of other drivers.
    pub devices: DeviceAllocationResult,
    /// The pods that the claim is reserved for. They are in the claim's namespace, and may be on other nodes.
    pub pods: Vec<PodRef>,
    /// The claim's name in its pod's spec, if it was made from a template. It comes from an annotation, which
    /// the API server does not validate.
    pub pod_claim_name: Option<String>,
}

/// A pod that uses a claim.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodRef {
    /// The pod's name.
    pub name: String,
    /// The pod's UID.
    pub uid: String,
}

/// Reads claims directly from the API server, because a cache may not have the allocation yet.
#[derive(Clone)]
pub struct Claims {
    client: Client,
    timeout: Duration,
}

impl Claims {
    /// Reading a claim is retried until `timeout`, because the kubelet waits a minute before its own retry.
    pub fn new(client: Client, timeout: Duration) -> Self {
        Self { client, timeout }
    }

    /// Reads the claim's allocation, after checking that the stored claim has the expected UID.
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
            pod_claim_name: found.metadata.annotations.unwrap_or_default().remove(POD_CLAIM_NAME),
        })
    }

    /// Replaces the driver's entries in the claim's `status.devices`. There is no retry, and a conflict
    /// with another writer is reported as [`ClaimError::Unreachable`].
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

    /// The allocated devices of one pool, each with its claim as `namespace/name`.
    ///
    /// The API server can't select claims by node, so this lists every claim in the cluster. Use it sparingly.
    pub async fn allocated_in(
        &self,
        driver: &str,
        pool: &str,
    ) -> Result<Vec<(String, String)>, RequestError> {
        self.collect(|claim| {
            let name = format!("{}/{}", claim.namespace().unwrap_or_default(), claim.name_any());
            let ours = results_of(claim).filter(|result| result.driver == driver && result.pool == pool);
            ours.map(|result| (result.device.clone(), name.clone())).collect()
        })
        .await
    }

    /// Each pod or other consumer, as `namespace/name`, of the claims that have a device for which
    /// `is_wanted` is true. This lists every claim in the cluster.
    pub async fn users_of(
        &self,
        is_wanted: impl Fn(&DeviceRequestAllocationResult) -> bool,
    ) -> Result<Vec<String>, RequestError> {
        self.collect(|claim| {
            let is_ours = results_of(claim).any(&is_wanted);
            let users =
                claim.status.iter().filter(|_| is_ours).flat_map(|status| &status.reserved_for).flatten();
            users.map(|user| format!("{}/{}", claim.namespace().unwrap_or_default(), user.name)).collect()
        })
        .await
    }

    async fn collect<T>(&self, extract: impl Fn(&ResourceClaim) -> Vec<T>) -> Result<Vec<T>, RequestError> {
        let (api, mut page, mut found) =
            (Api::<ResourceClaim>::all(self.client.clone()), ListParams::default().limit(500), Vec::new());
        loop {
            let list = Step::ListClaims.run_within(self.timeout, api.list(&page)).await?;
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
        let mut cause = format!("no answer within {:?}", self.timeout);
        let pauses = backoff::doubling(FIRST_PAUSE, LONGEST_PAUSE).build();
        for pause in pauses.take_while(|_| Instant::now() < deadline) {
            // Each attempt gets at most half the time, so that a dead connection leaves time to try a new one.
            match timeout_at(deadline.min(Instant::now() + self.timeout / 2), api.get(&claim.name)).await {
                Ok(Ok(found)) => return Ok(found),
                Ok(Err(kube::Error::Api(status))) if is_claim_not_found(claim, &status) => {
                    return Err(ClaimError::Missing);
                }
                Ok(Err(kube::Error::Api(status))) if status.code == 403 => {
                    return Err(ClaimError::Refused(status.message));
                }
                Ok(Err(error)) => cause = describe(&error),
                Err(_) => {}
            }
            sleep(pause).await;
        }
        Err(ClaimError::Unreachable(cause))
    }
}

fn results_of(claim: &ResourceClaim) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
    let allocation = claim.status.iter().flat_map(|status| &status.allocation);
    allocation.flat_map(|allocation| &allocation.devices).flat_map(|devices| &devices.results).flatten()
}

/// A proxy, or an API server that is still starting, also returns 404, but without the claim's name.
fn is_claim_not_found(claim: &ClaimRef, status: &kube::core::Status) -> bool {
    status.code == 404 && status.details.as_ref().is_some_and(|about| about.name == claim.name)
}
