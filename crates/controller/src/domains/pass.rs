//! The controller's loop. Each pass brings the cliques, channels, templates and domains into line with one view.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::resource::v1::DeviceClass;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client};
use kubelet_plugin::Events;
use model::domains::{Clique, Readiness, Serving, Shared, names};
use model::{DriverName, LogOnce};
use process::Fatal;
use tokio::sync::watch;
use tokio::time::sleep;

use super::assigner::Assigner;
use super::counts::Counts;
use super::server::Server;
use super::settings::Settings;
use super::view::{View, Watches};
use super::writer::Writer;
use super::{cliques, go_driver, leftovers, objects};

/// The pause after each pass, in which further changes gather.
const PAUSE: Duration = Duration::from_millis(200);
/// The time between passes while a write is waiting for its turn, or a channel for the end of its quarantine.
const POLL: Duration = Duration::from_secs(1);

pub async fn run(
    client: Client,
    settings: &Settings,
    counts: &watch::Sender<Option<Counts>>,
) -> Result<Infallible, Fatal> {
    let mut writer = Writer::new(&client, &settings.namespace);
    let serving = Serving { domains: settings.channels.is_some() };
    go_driver::wait_until_it_has_stopped(&client, &writer.config_maps(), &serving).await?;
    let (mut watches, mut logged) = (Watches::start(&client, settings), LogOnce::default());
    let mut assigner = settings.channels.clone().map(|band| Assigner::new(band, settings));
    let events = Events::start(&client, DriverName::COMPUTE_DOMAIN.0, "");
    let mut server = Server::new(events, &settings.all_channels_namespaces);
    loop {
        if let Some(view) = watches.view(Timestamp::now().as_second()) {
            let cliques = store_cliques(&mut writer, &view, settings.clique_size).await;
            if let Some(assigner) = &mut assigner {
                counts.send_replace(Some(
                    serve_domains(&mut writer, assigner, &mut server, &view, cliques.as_ref()).await,
                ));
            }
            // Last, so that the domains which are taken over have their channels before any node serves a claim.
            match view.config_maps.get(names::SERVING) {
                Some(stored) => drop(writer.store(&serving, Some(stored)).await),
                // Helm deletes it while this controller is stopping, and would refuse to adopt a new one.
                None => writer.failures.push(format!(
                    "the ConfigMap {} is missing, so new nodes wait; `helm upgrade` restores it",
                    names::SERVING
                )),
            }
            logged
                .new_messages(std::mem::take(&mut writer.failures))
                .for_each(|failure| tracing::warn!("{failure}"));
        }
        sleep(PAUSE).await;
        tokio::select! {
            changed = watches.changed() => changed?,
            () = sleep(POLL), if writer.has_recent_writes() || server.is_waiting => {}
        }
    }
}

/// Returns `None` if the administrator runs the daemons.
async fn store_cliques(
    writer: &mut Writer,
    view: &View,
    size: Option<u32>,
) -> Option<BTreeMap<String, Clique>> {
    let stored = Vec::from_iter(view.config_maps.values().filter_map(Clique::from_config_map));
    let cliques = size.map(|size| cliques::plan(view, stored.clone(), size));
    for clique in cliques.iter().flat_map(BTreeMap::values) {
        let _ = writer.store(clique, view.config_maps.get(&clique.object_name())).await;
    }
    for gone in stored.iter().filter(|own| cliques.as_ref().is_none_or(|all| !all.contains_key(&own.id))) {
        writer.delete::<ConfigMap>(&view.config_maps[&gone.object_name()].metadata).await;
    }
    cliques
}

async fn serve_domains(
    writer: &mut Writer,
    assigner: &mut Assigner,
    server: &mut Server,
    view: &View,
    cliques: Option<&BTreeMap<String, Clique>>,
) -> Counts {
    if !view.has_class {
        let _ = writer.create(&Api::<DeviceClass>::all(writer.client.clone()), "", objects::class()).await;
    }
    let (assignments, mut counts) = (assigner.pass(writer, view).await, Counts::default());
    leftovers::remove(writer, view).await;
    server.begin_a_pass(view);
    for (uid, domain) in view.live_domains() {
        let assignment = assignments.get(uid).ok_or_else(|| assigner.failure(domain, &assignments));
        match server.serve(writer, domain, assignment, view, cliques).await {
            Readiness::Ready => counts.ready += 1,
            Readiness::NotReady => counts.not_ready += 1,
        }
    }
    counts.free_channels = assigner.band.len();
    for (owner, channel) in assignments.values().filter_map(|own| Some((own.owner.as_ref()?, own.channel))) {
        counts.free_channels = counts.free_channels.saturating_sub(assigner.band.contains(&channel).into());
        *if owner.is_deleted { &mut counts.held_channels } else { &mut counts.assigned_channels } += 1;
        server.is_waiting |= owner.unclaimed_since.is_some();
    }
    counts
}
