//! Removes what NVIDIA's device plugin and the Go driver leave behind in the cluster.

use std::convert::Infallible;
use std::time::Duration;

use k8s_openapi::api::apps::v1::Deployment;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, Client, ResourceExt};
use kubelet_plugin::describe;
use model::LogOnce;
use node::device_plugins::is_gpu_resource;
use prepare::Context;
use process::Fatal;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

const RETRY: Duration = Duration::from_secs(10);
const REQUEST_LIMIT: Duration = Duration::from_secs(30);
/// The prefix of the Go driver's MPS Deployments. The claim's UID and a hash of the daemon's devices follow it.
const MPS_DEPLOYMENT: &str = "mps-control-daemon-";
const UID_LENGTH: usize = 36;

/// Removes a departed device plugin's resources from the Node's status, where the kubelet leaves them at 0. The
/// scheduler of Kubernetes 1.34 still treats them as a device plugin's, so pods that ask for `nvidia.com/gpu` would
/// stay Pending.
pub async fn remove_device_plugin_resources(context: &Context) -> Result<Infallible, Fatal> {
    let Some(finder) = &context.device_plugins else { return std::future::pending().await };
    let (own_node, events) = (&context.own_node, &context.events);
    let (mut metadata, mut reported) = (own_node.metadata.clone(), LogOnce::default());
    loop {
        let mut names =
            Vec::from_iter(metadata.borrow_and_update().iter().flat_map(|node| node.empty_resources.clone()));
        names.retain(|name| is_gpu_resource(name));
        if names.is_empty() {
            metadata.changed().await?;
            continue;
        }
        let (finder, list) = (finder.clone(), names.join(", "));
        if spawn_blocking(move || finder.find()).await?.are_gone() {
            match own_node.remove_resources(&names).await {
                Ok(()) => events.note(
                    "MigrationStep",
                    &format!("removed the device plugin's {list} from the Node's status"),
                ),
                Err(cause) => reported
                    .new_messages(vec![format!(
                        "cannot remove the device plugin's {list} from the Node's status: {cause}"
                    )])
                    .for_each(|failure| events.warn("MigrationStep", failure)),
            }
        }
        sleep(RETRY).await;
    }
}

/// Deletes each of the Go driver's MPS Deployments on this node once its claim has ended. The Go driver has stopped, so
/// nothing else would delete them. The task goes idle when none is left.
pub async fn delete_mps_deployments(context: &Context, client: &Client, namespaces: &[String]) -> Infallible {
    futures::future::join_all(namespaces.iter().map(|namespace| delete_in(context, client, namespace))).await;
    std::future::pending().await
}

async fn delete_in(context: &Context, client: &Client, namespace: &str) {
    let (deployments, mut reported) = (Api::namespaced(client.clone(), namespace), LogOnce::default());
    let mut changes = context.store.changes.subscribe();
    loop {
        let outcome = timeout(REQUEST_LIMIT, delete_unused(context, &deployments)).await;
        match outcome.unwrap_or(Err("no answer in time".into())) {
            Ok(waiting) if waiting.is_empty() => return,
            Ok(waiting) => {
                while waiting.iter().all(|uid| context.may_hold(uid)) {
                    let _ = timeout(RETRY, changes.changed()).await;
                    // The kubelet forgets a claim just after its release.
                    sleep(Duration::from_millis(500)).await;
                }
            }
            Err(cause) => {
                let failure =
                    format!("cannot delete the Go driver's MPS Deployments in {namespace}: {cause}");
                reported
                    .new_messages(vec![failure])
                    .for_each(|failure| context.events.warn("MigrationStep", failure));
                sleep(6 * RETRY).await;
            }
        }
    }
}

/// Deletes the Deployments of ended claims. Returns the UIDs of the claims that still need theirs.
async fn delete_unused(context: &Context, deployments: &Api<Deployment>) -> Result<Vec<String>, String> {
    let mut waiting = Vec::new();
    for deployment in deployments.list(&ListParams::default()).await.map_err(|error| describe(&error))? {
        let (name, spec) = (deployment.name_any(), deployment.spec);
        let is_here =
            spec.and_then(|spec| spec.template.spec?.node_name).is_some_and(|node| node == context.node_name);
        let Some(uid) =
            name.strip_prefix(MPS_DEPLOYMENT).and_then(|id| id.get(..UID_LENGTH)).filter(|_| is_here)
        else {
            continue;
        };
        if context.may_hold(uid) {
            waiting.push(uid.into());
            continue;
        }
        deployments.delete(&name, &DeleteParams::default()).await.map_err(|error| describe(&error))?;
        context.events.note(
            "MigrationStep",
            &format!("deleted the Go driver's Deployment {name}, whose claim has ended"),
        );
    }
    Ok(waiting)
}
