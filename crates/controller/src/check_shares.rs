//! Helm's pre-install and pre-upgrade hook. It fails if a request for part of a device would get the whole device.

use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use kube::Api;
use kube::api::PostParams;
use model::DriverName;
use process::Fatal;
use serde_json::json;

pub fn run(driver: DriverName) -> Result<(), Fatal> {
    process::run(async |stop| stop.or_outcome_of(check_shares(driver)).await.ok_or("stopped")?)
}

/// Makes a dry run, since with DRAConsumableCapacity off the API server drops a request's amount without an error.
async fn check_shares(driver: DriverName) -> Result<(), Fatal> {
    let request = json!({"deviceClassName": driver.0, "capacity": {"requests": {"memory": "1Gi"}}});
    let spec = json!({"spec": {"devices": {"requests": [{"name": "trial", "exactly": request}]}}});
    let trial = serde_json::from_value(json!({"metadata": {"generateName": "dry-run-"}, "spec": spec}))?;
    let templates = Api::<ResourceClaimTemplate>::default_namespaced(process::cluster::connect(None).await?);
    let stored = templates.create(&PostParams { dry_run: true, ..Default::default() }, &trial).await;
    let stored = stored
        .map_err(|error| format!("cannot try a request for a share: {}", kubelet_plugin::describe(&error)))?;
    let requests = stored.spec.spec.devices.into_iter().flat_map(|devices| devices.requests).flatten();
    match requests.filter_map(|request| request.exactly?.capacity).next() {
        Some(_) => Ok(()),
        None => Err("consumableShares is set, but the cluster's feature gate DRAConsumableCapacity is off, so a request for \
                     part of a GPU would take all of it. Turn that gate on, or remove the value"
            .into()),
    }
}
