//! Finds the Go driver's controller, and the DaemonSets that it made for its domains.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PartialObjectMeta};
use kube::{Api, Client, ResourceExt};
use model::LogOnce;
use model::domains::names::{DOMAIN_KEY, SERVING};
use model::domains::{Serving, Shared};
use process::Fatal;
use process::cluster::{Mirror, mirror};

use super::objects::has_finalizer;
use super::writer::request;

const PROGRAM: &str = "compute-domain-controller";

/// Returns at once if this controller has served before: any tenant can make such a Deployment, and must not stop it.
pub async fn wait_until_it_has_stopped(
    client: &Client,
    maps: &Api<ConfigMap>,
    own: &Serving,
) -> Result<(), Fatal> {
    let (mut controllers, mut logged) = (controllers(client), LogOnce::default());
    let is_own = |map: ConfigMap| Serving::from_config_map(&map).as_ref() == Some(own);
    while !request(maps.get(SERVING)).await.is_ok_and(is_own) {
        let found = controllers.borrow_and_update().clone();
        if found.as_ref().is_some_and(BTreeMap::is_empty) {
            break;
        }
        for name in logged.new_messages(found.unwrap_or_default().into_values().collect()) {
            tracing::warn!("the Go driver's controller {name} serves ComputeDomains, so this one waits");
        }
        controllers.changed().await?;
    }
    Ok(())
}

/// The namespace and name of each Deployment that runs the Go driver's controller.
fn controllers(client: &Client) -> Mirror<String> {
    mirror(Api::all(client.clone()), "", |deployment: Deployment| {
        let name = format!("{}/{}", deployment.namespace()?, deployment.name_any());
        let (spec, running) = (deployment.spec?, deployment.status.and_then(|status| status.replicas));
        let mut commands =
            spec.template.spec.iter().flat_map(|pod| &pod.containers).flat_map(|own| &own.command);
        let is_go_driver = commands.any(|command| command.first().is_some_and(|program| program == PROGRAM));
        (is_go_driver && spec.replicas.max(running) > Some(0)).then_some(name)
    })
}

pub fn daemon_sets(client: &Client) -> Mirror<ObjectMeta> {
    mirror(Api::all(client.clone()), "", |set: PartialObjectMeta<DaemonSet>| {
        // Before v25.12 their names are generated.
        let is_go_driver = set.labels().contains_key(DOMAIN_KEY) && has_finalizer(&set.metadata);
        is_go_driver.then_some(set.metadata)
    })
}
