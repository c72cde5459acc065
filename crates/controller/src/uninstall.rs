//! Helm's pre-delete hook. It patches the plugin's DaemonSet to run the clean-up instead of the plugin, which reaches
//! the same nodes with the same mounts. A plugin that is only told to stop cleans up nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use api::cluster::GPU_CONTAINER;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::{Container, Pod};
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceSlice};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use kubelet_plugin::{Claims, Events, describe};
use model::DriverName;
use model::domains::names::PLUGIN_CONTAINER;
use model::imex::channel_of;
use process::Fatal;
use process::cluster::{Mirror, mirror};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// The annotation that forces an uninstall. It goes on the DaemonSet, since `helm uninstall` takes no new values.
const FORCE: &str = "gpu.nvidia.com/force-uninstall";
/// Each of the plugin pod's containers, with the command that cleans up after it.
const CLEANERS: [(&str, &str); 2] =
    [(GPU_CONTAINER, "clean-node"), (PLUGIN_CONTAINER, "clean-compute-domains")];
const UNREACHED: &str = "it could not be reached in time";
/// How long to wait for claims to be released. A claim stays reserved for a moment after its pod has gone.
const RELEASE_LIMIT: Duration = Duration::from_secs(5);
const REQUEST_LIMIT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(500);
/// The most pods to name in a message, and the most nodes that get an Event.
const MAX_NAMED: usize = 50;

/// The outcome of the clean-up, by node name.
type Outcomes = BTreeMap<String, Result<String, String>>;

/// A pod of the driver's namespace.
#[derive(PartialEq)]
struct NodePod {
    owner_uid: String,
    node: String,
    /// `Ok` once the clean-up has finished, with a message if something had to stay. `Err` says why it has not
    /// finished.
    outcome: Result<String, String>,
}

/// `name` is the prefix of the release's object names. `limit` is how long the nodes have to clean up.
pub fn run(driver: DriverName, name: &str, limit: Duration, has_domains: bool) -> Result<(), Fatal> {
    process::run(async |stop| {
        stop.or_outcome_of(uninstall(driver, name, limit, has_domains)).await.ok_or("stopped")?
    })
}

async fn uninstall(driver: DriverName, name: &str, limit: Duration, has_domains: bool) -> Result<(), Fatal> {
    let client = process::cluster::connect(None).await?;
    let sets = Api::<DaemonSet>::default_namespaced(client.clone());
    let plugin =
        sets.get_opt(&format!("{name}-kubelet-plugin")).await.map_err(failed("read the DaemonSet"))?;
    // Without the DaemonSet, as after a failed install, no node can be reached.
    let Some(plugin) = plugin else { return Ok(()) };
    let mut pods = mirror(Api::default_namespaced(client.clone()), "", NodePod::of);
    timeout(REQUEST_LIMIT, pods.wait_for(Option::is_some))
        .await
        .or(Err("cannot list the plugin's pods"))??;
    let mut nodes = BTreeMap::new();
    note_outcomes(&mut nodes, &mut pods, &plugin);
    let serves_domains =
        has_domains && crate::domains::serves_domains(&client).await.map_err(failed("read a ConfigMap"))?;
    if plugin.annotations().get(FORCE).is_none_or(|value| !value.trim().eq_ignore_ascii_case("true")) {
        let serves_gpus = containers_of(&plugin).any(|container| container.name == GPU_CONTAINER);
        let drivers = [serves_gpus.then_some(driver), serves_domains.then_some(DriverName::COMPUTE_DOMAIN)];
        refuse_while_claims_are_held(
            &client,
            &Vec::from_iter(drivers.into_iter().flatten()),
            &plugin,
            &nodes,
        )
        .await?;
    }

    let deadline = Instant::now() + limit;
    let (controllers, controller) =
        (Api::<Deployment>::default_namespaced(client.clone()), format!("{name}-controller"));
    unless_gone(controllers.delete(&controller, &DeleteParams::foreground()).await)
        .map_err(failed("stop the controller"))?;
    for daemons in ["mps", "imex"] {
        unless_gone(sets.delete(&format!("{name}-{daemons}"), &DeleteParams::default()).await)
            .map_err(failed("stop the daemons' pods"))?;
    }
    let patch = Patch::Merge(clean_up_patch(&plugin));
    sets.patch(&plugin.name_any(), &PatchParams::default(), &patch)
        .await
        .map_err(failed("start the clean-up"))?;
    while nodes.values().any(Result::is_err) && timeout_at(deadline, pods.changed()).await.is_ok() {
        note_outcomes(&mut nodes, &mut pods, &plugin);
    }

    // Wait for the controller to stop, or it would publish the deleted pools again.
    while Instant::now() < deadline
        && controllers.get_opt(&controller).await.map_err(failed("read the controller"))?.is_some()
    {
        sleep(POLL).await;
    }
    // Delete only the slices that belong to no node. Each kubelet deletes its own node's slices, and those of other
    // nodes may be the Go driver's.
    let (slices, own) = (
        Api::<ResourceSlice>::all(client.clone()),
        ListParams::default().fields(&format!("spec.driver={driver},spec.nodeName=")),
    );
    slices
        .delete_collection(&DeleteParams::default(), &own)
        .await
        .map_err(failed("delete the IMEX pools"))?;
    if containers_of(&plugin).any(|container| container.name == PLUGIN_CONTAINER) {
        let keeps_channels = nodes
            .values()
            .any(|outcome| outcome.as_ref().is_ok_and(|kept| !kept.is_empty()) || outcome.is_err());
        crate::domains::remove_all(&client, serves_domains, keeps_channels)
            .await
            .map_err(failed("release the ComputeDomains"))?;
    }
    report(&client, driver, nodes).await;
    Ok(())
}

async fn refuse_while_claims_are_held(
    client: &Client,
    drivers: &[DriverName],
    plugin: &DaemonSet,
    nodes: &Outcomes,
) -> Result<(), Fatal> {
    let (claims, deadline) = (Claims::new(client.clone(), REQUEST_LIMIT), Instant::now() + RELEASE_LIMIT);
    // The Go driver may serve other nodes under the same name.
    let is_ours = |result: &DeviceRequestAllocationResult| {
        drivers.iter().any(|driver| result.driver == driver.0)
            && (nodes.contains_key(&result.pool) || channel_of(&result.device).is_some())
    };
    loop {
        let users =
            claims.users_of(is_ours).await.map_err(|cause| format!("cannot list the claims: {cause}"))?;
        let users = Vec::from_iter(BTreeSet::from_iter(users));
        if users.is_empty() {
            return Ok(());
        } else if Instant::now() >= deadline {
            let more = Some(users.len().saturating_sub(MAX_NAMED)).filter(|more| *more > 0);
            return Err(format!(
                "nothing was uninstalled, since these pods hold claims and could not finish terminating without the \
                 plugin: {}{}. Delete them and uninstall again. To uninstall under them, first run: kubectl -n {} \
                 annotate daemonset {} {FORCE}=true",
                users[..users.len().min(MAX_NAMED)].join(", "),
                more.map(|more| format!(" and {more} more")).unwrap_or_default(),
                client.default_namespace(),
                plugin.name_any(),
            )
            .into());
        }
        sleep(2 * POLL).await;
    }
}

fn containers_of(plugin: &DaemonSet) -> impl Iterator<Item = &Container> {
    plugin.spec.iter().flat_map(|spec| &spec.template.spec).flat_map(|pod| &pod.containers)
}

/// Builds the DaemonSet patch that makes every node stop its plugin at once and then clean up.
fn clean_up_patch(plugin: &DaemonSet) -> serde_json::Value {
    let cleaner = |own: &Container| {
        let (_, command) = CLEANERS.into_iter().find(|(name, _)| *name == own.name)?;
        let args = Some(vec![command.into()]);
        Some(Container {
            args,
            startup_probe: None,
            liveness_probe: None,
            readiness_probe: None,
            ..own.clone()
        })
    };
    let pod = json!({"containers": Vec::from_iter(containers_of(plugin).filter_map(cleaner))});
    let strategy =
        json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "100%"}});
    json!({"spec": {"updateStrategy": strategy, "template": {"spec": pod}}})
}

/// Updates each node's outcome from its pod. A node stays in the list while it has no pod, between the end of the old
/// pod and the start of the new one.
fn note_outcomes(nodes: &mut Outcomes, pods: &mut Mirror<NodePod>, plugin: &DaemonSet) {
    for pod in pods.borrow_and_update().iter().flat_map(BTreeMap::values) {
        if Some(&pod.owner_uid) == plugin.metadata.uid.as_ref()
            && !nodes.get(&pod.node).is_some_and(Result::is_ok)
        {
            nodes.insert(pod.node.clone(), pod.outcome.clone());
        }
    }
}

async fn report(client: &Client, driver: DriverName, nodes: Outcomes) {
    let (count, mut unclean) = (nodes.len(), Vec::new());
    for (node, outcome) in nodes {
        match outcome {
            Ok(kept) if kept.is_empty() => {}
            Ok(kept) => unclean.push((node, format!("was cleaned up in part: {kept}"))),
            Err(cause) => unclean.push((node, format!("was not cleaned up: {cause}"))),
        }
    }
    println!("{} of {count} nodes are clean", count - unclean.len());
    unclean.iter().for_each(|(node, fate)| println!("node {node} {fate}"));
    let warn = async |(node, fate): &(String, String)| {
        let events = Events::start(client, driver.0, node);
        events.warn("NotCleanedUp", &format!("gpu-dra was uninstalled, but this node {fate}"));
        events.flush().await;
    };
    futures::future::join_all(unclean.iter().take(MAX_NAMED).map(warn)).await;
}

impl NodePod {
    fn of(pod: Pod) -> Option<Self> {
        let is_cleaner = |own: &&Container| {
            own.args.iter().flatten().any(|word| CLEANERS.iter().any(|pair| word == pair.1))
        };
        let cleaners = pod.spec.iter().flat_map(|spec| &spec.containers).filter(is_cleaner);
        let outcome_of = |cleaner: &Container| {
            // The kubelet keeps restarting the finished container, so its exit may be in `state` or in `last_state`.
            let statuses = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
            let states =
                statuses.filter(|own| own.name == cleaner.name).flat_map(|own| [&own.state, &own.last_state]);
            let ended = states.flatten().find_map(|state| state.terminated.as_ref()).ok_or(UNREACHED)?;
            let message = ended.message.as_deref().unwrap_or_default().trim().to_owned();
            if ended.exit_code == 0 { Ok(message) } else { Err(message) }
        };
        let outcome = cleaners.map(outcome_of).collect::<Result<Vec<_>, _>>().and_then(|mut kept| {
            kept.first().ok_or(UNREACHED)?;
            kept.retain(|message| !message.is_empty());
            Ok(kept.join("; "))
        });
        Some(Self {
            owner_uid: pod.owner_references().first()?.uid.clone(),
            node: pod.spec?.node_name?,
            outcome,
        })
    }
}

fn unless_gone<T>(outcome: kube::Result<T>) -> kube::Result<()> {
    match outcome {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        other => other.map(drop),
    }
}

fn failed(step: &str) -> impl FnOnce(kube::Error) -> String {
    move |error| format!("cannot {step}: {}", describe(&error))
}
