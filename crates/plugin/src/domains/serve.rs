//! Assembles the plugin's parts, and runs them until the process is told to stop.

use std::convert::Infallible;
use std::sync::Arc;

use kubelet_plugin::{Claims, Events, OwnNode, Publisher, Server, ServerConfig, Status};
use model::DriverName;
use node::NodeState;
use node::containers::Containers;
use node::host::cri::CdiCheck;
use process::http::listen;
use process::supervisor::{self, Group};
use process::{Fatal, Stop};
use tokio::sync::watch;

use super::context::Context;
use super::jobs::Jobs;
use super::service::Service;
use super::settings::{Daemon, Settings};
use super::{announce, go_driver, janitor, metrics, scan_loop};
use crate::enforcement::Enforcement;
use crate::labels;
use crate::metrics::Metrics;
use crate::pod_replacement::Replacement;

const DRIVER: DriverName = DriverName::COMPUTE_DOMAIN;

pub fn run(settings: Settings) -> Result<(), Fatal> {
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = settings.node_name, "starting");
    process::run(async |stop| serve(settings, stop).await)
}

async fn serve(settings: Settings, stop: Stop) -> Result<(), Fatal> {
    let client = process::cluster::connect(settings.kubeconfig.as_deref()).await?;
    settings.claims.create()?;
    settings.imex.create()?;
    std::fs::create_dir_all(&settings.gpu_store.locks.directory)?;
    let (status, standby) = (watch::Sender::<Option<Status>>::new(None), watch::Sender::new(false));
    if let Some(port) = settings.probe_port {
        let listener = listen("probes", (None, port)).await?;
        let probes =
            kubelet_plugin::serve_probes_with_standby(listener, status.subscribe(), standby.subscribe());
        supervisor::spawn("the probes", probes);
    }
    let states = watch::Sender::new(NodeState::Unknown);
    let context = Arc::new(Context {
        claims: Claims::new(client.clone(), settings.api_timeout),
        own_node: OwnNode::watch(&client, DRIVER.0, &settings.node_name),
        events: Events::start(&client, DRIVER.0, &settings.node_name),
        containers: Containers::on(&settings.host, &settings.kubelet_state),
        grant_hook: Enforcement::hook_on(&settings.host, &settings.volume_root),
        states: states.subscribe(),
        is_scan_stale: false.into(),
        leftovers: Default::default(),
        client,
        settings,
    });
    let (settings, calls) = (&context.settings, Arc::new(Metrics::new(DRIVER)));
    metrics::serve(&context, &calls).await?;

    // The server outlives `work`, so that kubelet calls in progress can finish.
    let mut server = None;
    let work = async {
        go_driver::wait_until_it_has_stopped(&context, &standby).await?;
        scan_loop::start(context.clone(), states).await?;
        if settings.tickets == 0 {
            standby.send_replace(true);
        } else {
            let cdi_check = settings.checks_cdi.then(|| CdiCheck::new(settings.host.clone()));
            let service = Service { context: context.clone(), cdi_check, metrics: calls };
            let config = ServerConfig {
                driver_name: DRIVER.to_string(),
                registry_directory: settings.registry_directory.clone(),
                plugin_directory: settings.claims.directory.clone(),
            };
            let started = server.insert(Server::start(&config, Arc::new(service))?).status();
            status.send_replace(Some(started.clone()));
            started.registered().await;
        }
        own(&context).await
    };
    let outcome = stop.or_failure_of(work).await;
    if let Some(server) = server {
        server.shutdown().await;
    }
    outcome
}

/// Runs what only one of a node's plugin pods may do.
async fn own(context: &Arc<Context>) -> Result<Infallible, Fatal> {
    let Context { settings, client, events, .. } = &**context;
    let _ownership = settings.claims.locks.ownership().await?;
    tracing::info!("this instance now publishes and cleans up");
    let (reports, (lingering, lingers), (pool, wanted)) =
        (watch::Sender::new(None), watch::channel(None), watch::channel(None));
    let mut tasks = Group::default();
    tasks.add("the janitor", janitor::run(context, lingering));
    tasks.add("the keeper of nvidia-imex", announce::observe(context.clone(), lingers, &reports, pool));
    tasks.add("the report to the controller", announce::annotate(context, reports.subscribe()));
    if settings.tickets > 0 {
        let publisher = Publisher::new(client, DRIVER.0, &settings.node_name).reporting_to(events.clone());
        tasks.add("the publisher", async { Ok(publisher.run(wanted).await) });
    }
    if settings.labels_clique {
        tasks.add("the clique label", labels::run(context.states.clone(), context.own_node.clone()));
    }
    if let Daemon::Own(Some(daemon_set)) = &settings.daemon {
        let (node_name, daemons) = (&settings.node_name, Jobs(context.clone()));
        let replacement = Replacement { client, daemon_set, node_name, events, daemons };
        tasks.add("the IMEX pod's replacement", replacement.keep_current());
    }
    Err(tasks.run().await)
}
