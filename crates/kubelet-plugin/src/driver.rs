//! The DRA service: the kubelet gets one result for each claim, even if other claims of the call fail.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::watch;
use tonic::{Request, Response, Status};
use tracing::Instrument;

use crate::claim_ref::ClaimRef;
use crate::health::DeviceHealth;
use crate::proto::dra::{self, dra_plugin_server::DraPlugin};

/// One allocated device, ready for a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PreparedDevice {
    /// The request of the allocation result. It may name a subrequest, as in `main/sub`.
    pub request: String,
    /// The device's pool.
    pub pool: String,
    /// The device's name.
    pub device: String,
    /// The CDI devices to inject. The kubelet reports health under the first ID, so put the device's own ID first.
    pub cdi_ids: Vec<String>,
    /// The share ID of the allocation result, if the device is shared.
    pub share_id: Option<String>,
}

/// The vendor-specific part of a plugin. Calls can overlap, even for one claim, and must be idempotent.
///
/// When the kubelet gives up on a call, the call's future is dropped at its next `.await`. Change state
/// only in work that can't be cancelled, such as `spawn_blocking`.
pub trait Driver: Send + Sync + 'static {
    /// The kubelet shows this error in an Event on the pod.
    type Error: fmt::Display;

    /// Makes the claim's devices ready for containers. A repeated call must return the same CDI IDs, because
    /// the kubelet keeps those of the first.
    fn prepare(
        &self,
        claim: &ClaimRef,
    ) -> impl Future<Output = Result<Vec<PreparedDevice>, Self::Error>> + Send;

    /// Undoes `prepare`. It must succeed for a claim that was never prepared, and must not read the claim, which
    /// may be deleted already.
    fn unprepare(&self, claim: &ClaimRef) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// The current health of all of the driver's devices. The default reports no devices.
    fn health(&self) -> watch::Receiver<Vec<DeviceHealth>> {
        watch::channel(Vec::new()).1
    }
}

pub(crate) struct DraService<D>(pub(crate) Arc<D>);

#[tonic::async_trait]
impl<D: Driver> DraPlugin for DraService<D> {
    async fn node_prepare_resources(
        &self,
        request: Request<dra::NodePrepareResourcesRequest>,
    ) -> Result<Response<dra::NodePrepareResourcesResponse>, Status> {
        let prepare = async |claim: ClaimRef| self.0.prepare(&claim).await.map_err(|error| error.to_string());
        let answer = |result: Result<Vec<PreparedDevice>, String>| match result {
            Ok(devices) => dra::NodePrepareResourceResponse {
                devices: devices.into_iter().map(dra::Device::from).collect(),
                error: String::new(),
            },
            Err(error) => dra::NodePrepareResourceResponse { devices: Vec::new(), error },
        };
        let results = for_each_claim("prepare", request.into_inner().claims, prepare).await;
        let claims = results.into_iter().map(|(uid, result)| (uid, answer(result))).collect();
        Ok(Response::new(dra::NodePrepareResourcesResponse { claims }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<dra::NodeUnprepareResourcesRequest>,
    ) -> Result<Response<dra::NodeUnprepareResourcesResponse>, Status> {
        let unprepare =
            async |claim: ClaimRef| self.0.unprepare(&claim).await.map_err(|error| error.to_string());
        let answer = |result: Result<(), String>| dra::NodeUnprepareResourceResponse {
            error: result.err().unwrap_or_default(),
        };
        let results = for_each_claim("unprepare", request.into_inner().claims, unprepare).await;
        let claims = results.into_iter().map(|(uid, result)| (uid, answer(result))).collect();
        Ok(Response::new(dra::NodeUnprepareResourcesResponse { claims }))
    }
}

/// Runs `work` for all claims concurrently, once for each UID.
async fn for_each_claim<T, F: Future<Output = Result<T, String>>>(
    operation: &'static str,
    claims: Vec<dra::Claim>,
    work: impl Fn(ClaimRef) -> F,
) -> Vec<(String, Result<T, String>)> {
    let distinct: HashMap<_, _> = claims.into_iter().map(|claim| (claim.uid.clone(), claim)).collect();
    let runs = distinct.into_values().map(|claim| {
        let checked = ClaimRef::new(&claim.namespace, &claim.name, &claim.uid);
        let run =
            checked.map(|claim| (tracing::info_span!("claim", claim = %claim, uid = claim.uid), work(claim)));
        async move {
            let result = match run {
                Ok((span, work)) => logged(operation, work).instrument(span).await,
                Err(malformed) => logged(operation, std::future::ready(Err(malformed.to_string()))).await,
            };
            (claim.uid, result)
        }
    });
    futures::future::join_all(runs).await
}

async fn logged<T>(operation: &str, work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    let outcome = std::panic::AssertUnwindSafe(work).catch_unwind().await;
    let result = outcome.unwrap_or_else(|_| Err("the driver hit a bug; its log has the details".into()));
    match &result {
        Ok(_) => tracing::info!("{operation} succeeded"),
        Err(error) => tracing::warn!("{operation} failed: {error}"),
    }
    result
}

impl From<PreparedDevice> for dra::Device {
    fn from(device: PreparedDevice) -> Self {
        // The kubelet matches this name exactly against the container's request, which has no subrequest part.
        let main_request = device.request.split('/').next().unwrap_or_default();
        Self {
            request_names: vec![main_request.into()],
            pool_name: device.pool,
            device_name: device.device,
            cdi_device_ids: device.cdi_ids,
            share_id: device.share_id,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_fails_only_its_own_claim() {
        let claim = |uid: &str| dra::Claim { namespace: "n".into(), name: "c".into(), uid: uid.into() };
        let work = async |claim: ClaimRef| if claim.uid == "bad" { panic!("a bug") } else { Ok(()) };
        let mut results =
            for_each_claim("test", vec![claim("bad"), claim("good"), claim("good")], work).await;
        results.sort();
        assert!(matches!(&results[..], [(_, Err(_)), (_, Ok(()))]), "{results:?}");
    }
}
