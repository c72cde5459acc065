//! The DRA service: one result for each claim, whatever happens to the others.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::watch;
use tonic::{Request, Response, Status};
use tracing::Instrument;

use crate::DeviceHealth;
use crate::proto::dra::{self, dra_plugin_server::DraPlugin};

/// A claim, as the kubelet names it. The fields are checked, so they are safe in paths and URLs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClaimRef {
    /// Its namespace.
    pub namespace: String,
    /// Its name, which a later claim may reuse.
    pub name: String,
    /// What tells it from that later claim. Key all state by this.
    pub uid: String,
}

impl ClaimRef {
    /// Refuses what no API server would have issued.
    pub fn new(namespace: &str, name: &str, uid: &str) -> Result<Self, String> {
        let checked = |what: &str, text: &str, inner: &str, limit: usize| {
            let plain = |c: char| c.is_ascii_alphanumeric();
            let is_name = text.starts_with(plain) && text.chars().all(|c| plain(c) || inner.contains(c));
            if is_name && text.len() <= limit {
                return Ok(text.to_owned());
            }
            let shown: String = text.chars().take(64).collect();
            Err(format!(
                "{shown:?} is not a claim's {what}: that is 1 to {limit} letters, digits or any of {inner:?}"
            ))
        };
        Ok(Self {
            namespace: checked("namespace", namespace, "-", 63)?,
            name: checked("name", name, "-.", 253)?,
            uid: checked("UID", uid, "-", 128)?,
        })
    }
}

impl fmt::Display for ClaimRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// One allocated device, ready for a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PreparedDevice {
    /// The request of the allocation result. It may name a subrequest, as in `main/sub`.
    pub request: String,
    /// The device's pool.
    pub pool: String,
    /// The device's name.
    pub device: String,
    /// The kubelet shows health under the first of these, so that one should be the device's own.
    pub cdi_ids: Vec<String>,
    /// The allocation result's share, if it has one.
    pub share_id: Option<String>,
}

/// A vendor's part. Calls overlap, even for one claim, and either may be repeated at any time.
///
/// When the kubelet gives up on a call, its future is dropped at the next `.await`. Change state
/// only in work that runs to its end, such as `spawn_blocking`.
pub trait Driver: Send + Sync + 'static {
    /// Shown to the user in the pod's event.
    type Error: fmt::Display;

    /// Must return the same CDI IDs each time: the kubelet keeps the earlier ones.
    fn prepare(
        &self,
        claim: &ClaimRef,
    ) -> impl Future<Output = Result<Vec<PreparedDevice>, Self::Error>> + Send;

    /// Must succeed for a claim that was never prepared, and without reading the claim.
    fn unprepare(&self, claim: &ClaimRef) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// All of its devices, as they change. By default it reports on none.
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

/// Runs `work` for all claims side by side, once for each UID.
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
                Err(malformed) => logged(operation, std::future::ready(Err(malformed))).await,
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
        // The kubelet compares whole strings with a container's request, which names no subrequest.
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
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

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

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_accepted_claim_is_safe_in_paths_and_urls(name in "[a./?%é-]{0,4}", uid in "[a./\\x00-]{0,4}") {
            if let Ok(claim) = ClaimRef::new("default", &name, &uid) {
                for text in [claim.name, claim.uid] {
                    prop_assert!(!text.is_empty() && !text.starts_with('.') && !text.contains(['/', '?', '%', '\0']));
                }
            }
        }
    }
}
