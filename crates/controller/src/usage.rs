//! Keeps the ConfigMap from which tenants learn what is free.

use std::convert::Infallible;
use std::time::Duration;

use api::cluster::usage::{CONFIG_MAP, KEY, RENEWAL_SECONDS, Usage};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::resource::v1::ResourceClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use process::Fatal;
use process::cluster::mirror;
use serde_json::json;
use tokio::time::{sleep, timeout};

/// The least time between two writes.
const PAUSE: Duration = Duration::from_secs(2);

/// The chart makes the ConfigMap. It is not renewed while the claims are unknown, so that its readers see it age.
pub async fn run(client: Client, namespace: &str) -> Result<Infallible, Fatal> {
    let results = |claim: ResourceClaim| claim.status?.allocation?.devices?.results;
    let mut claims = mirror(Api::all(client.clone()), "", results);
    let maps = Api::<ConfigMap>::namespaced(client, namespace);
    loop {
        let usage = claims
            .borrow_and_update()
            .as_ref()
            .map(|claims| Usage::of(claims.values().flatten(), Time(Timestamp::now())));
        if let Some(usage) = usage {
            let patch = Patch::Merge(json!({"binaryData": {KEY: ByteString(usage.encode()?)}}));
            if let Err(error) = maps.patch(CONFIG_MAP, &PatchParams::default(), &patch).await {
                tracing::warn!(
                    "cannot write the ConfigMap {CONFIG_MAP}: {}",
                    kubelet_plugin::describe(&error)
                );
                claims.mark_changed();
            }
        }
        sleep(PAUSE).await;
        timeout(Duration::from_secs(RENEWAL_SECONDS), claims.changed()).await.unwrap_or(Ok(()))?;
    }
}
