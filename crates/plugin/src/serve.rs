//! Assembles the plugin's parts, and runs them until the process is told to stop.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use kubelet_plugin::{Claims, Events, OwnNode, Publisher, Server, ServerConfig, Status};
use model::faults::{Checked, Faults};
use node::containers::Containers;
use node::device_plugins::DevicePluginFinder;
use node::host::cri::CdiCheck;
use node::specs::BaseSpec;
use node::vfio::{BusScanner, Rebinder};
use node::{FabricManager, HOOK_FILE, NodeState, Scanner};
use prepare::{Context, Preparer, StatusWriter};
use process::http::listen;
use process::{Fatal, Stop, supervisor};
use tokio::sync::watch;

use crate::enforcement::Enforcement;
use crate::health::{self, FaultList, Watcher};
use crate::metrics::{self, Metrics};
use crate::owner::Owner;
use crate::repair::Repairer;
use crate::rescan_schedule::RescanSchedule;
use crate::retention::Retention;
use crate::scan_loop::ScanLoop;
use crate::service::Service;
use crate::settings::Settings;
use crate::takeover::Takeover;
use crate::{overrides, rollout};

pub fn run(settings: &Settings) -> Result<(), Fatal> {
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = settings.node_name, "starting");
    process::run(async |stop| serve(settings, stop).await)
}

async fn serve(settings: &Settings, stop: Stop) -> Result<(), Fatal> {
    let (client, store) = (process::cluster::connect(settings.kubeconfig.as_deref()).await?, &settings.store);
    store.create()?;
    let events = Events::start(&client, store.driver.0, &settings.node_name);
    let status = watch::Sender::<Option<Status>>::new(None);
    if let Some(port) = settings.probe_port {
        let listener = listen("probes", (None, port)).await?;
        supervisor::spawn("the probes", kubelet_plugin::serve_probes(listener, status.subscribe()));
    }
    let takeover = Takeover {
        registry_directory: settings.registry_directory.clone(),
        on_demand: settings.policy.on_demand,
        store: store.clone(),
        events: events.clone(),
    };

    // The server and the lock outlive `work`, so that kubelet calls in progress can finish.
    let (mut server, mut _go_driver_lock) = (None, None);
    let work = async {
        _go_driver_lock = Some(takeover.wait_until_it_has_stopped().await?);
        let (service, owner) = assemble(settings, &client, takeover).await?;
        let config = ServerConfig {
            driver_name: store.driver.to_string(),
            registry_directory: settings.registry_directory.clone(),
            plugin_directory: store.directory.clone(),
        };
        let started = server.insert(Server::start(&config, Arc::new(service))?).status();
        status.send_replace(Some(started.clone()));
        owner.run(started).await as Result<Infallible, Fatal>
    };
    let outcome = stop.or_failure_of(work).await;
    if let Some(server) = server {
        let is_last = !server.has_a_peer();
        server.shutdown().await;
        let held = store.claims.uids().map_or(0, |uids| uids.len());
        if is_last && held > 0 {
            let message = format!(
                "the plugin stops while {held} claims are prepared. Their pods keep running, but can't finish \
                 terminating until a plugin runs here again"
            );
            events.warn("StoppingWithClaims", &message);
        }
        events.flush().await;
    }
    outcome
}

/// Starts what every instance runs. Returns what the kubelet calls, and what only the owner runs.
async fn assemble<'a>(
    settings: &'a Settings,
    client: &kube::Client,
    takeover: Takeover,
) -> Result<(Service, Owner<'a>), Fatal> {
    let Settings { node_name, host, store, volume_root, specs, .. } = settings;
    let (events, metrics) = (takeover.events.clone(), Arc::new(Metrics::new(store.driver)));
    let own_node = OwnNode::watch(client, store.driver.0, node_name);
    let overrides = overrides::follow(own_node.clone(), store.clone());
    let fault_list = settings.health.is_some().then(|| FaultList::open(store.faults.clone()));

    let enforcement = Enforcement::new(settings, client, metrics.clone());
    let scanner = Scanner::new(host, volume_root, host.nvml().locking_in(store.locks.directory.clone()))?;
    let publisher = Publisher::new(client, store.driver.0, node_name).reporting_to(events.clone());
    let scanner =
        rollout::wait_for_a_driver(settings, scanner, &publisher, fault_list.as_ref(), &events).await?;
    if store.claims.uids().is_ok_and(|claims| !claims.is_empty()) {
        // The prepared claims' CDI specs need the hook. If this fails, the first scan retries and reports the failure.
        let _ = scanner.install_hook();
    }

    let (states, buses) = (watch::Sender::new(NodeState::Unknown), watch::Sender::default());
    let checked =
        watch::Sender::new(if fault_list.is_some() { Checked::default() } else { Checked::Elsewhere });
    let context = Arc::new(Context {
        node_name: node_name.clone(),
        policy: settings.policy,
        exempt_namespaces: settings.exempt_namespaces.clone(),
        store: store.clone(),
        specs: specs.clone(),
        base: BaseSpec::new(specs.clone(), store.clone(), enforcement.hook()),
        grant_hook: enforcement.hook(),
        setup_hook: volume_root.join(HOOK_FILE),
        daemons: settings.mps_daemons(),
        imex_daemon: settings.imex_daemon.clone(),
        domain_claims: settings.domain_claims.clone(),
        kernel: host.kernel(),
        containers: Containers::on(host, &settings.kubelet_state),
        device_plugins: (!settings.ignores_device_plugins)
            .then(|| Arc::new(DevicePluginFinder::new(host, store, overrides.clone()))),
        states: states.subscribe(),
        buses: buses.subscribe(),
        rebinder: Rebinder { host: host.clone(), locks: store.locks.directory.clone() },
        fabric_manager: FabricManager { host: host.clone(), endpoint: settings.fabric_manager.clone() },
        faults: fault_list.as_ref().map_or_else(|| watch::channel(Faults::default()).1, FaultList::faults),
        checked: checked.subscribe(),
        claims: Claims::new(client.clone(), settings.api_timeout),
        own_node,
        events,
    });

    let retention = Arc::new(Retention::new(scanner.store_directory(), store.clone()));
    let confirmed_at = watch::Sender::new(Instant::now());
    let scan_loop = ScanLoop {
        scanner,
        bus_scanner: BusScanner {
            host: host.clone(),
            store: store.clone(),
            features: settings.policy.bus_features,
        },
        buses,
        context: context.clone(),
        retention: retention.clone(),
        takeover: takeover.clone(),
        overrides: overrides.clone(),
        schedule: RescanSchedule::new(confirmed_at.subscribe()),
        checks_health: fault_list.is_some(),
    };
    scan_loop.start(states)?;
    let health = health::report(context.clone(), fault_list.is_some());
    metrics::serve(
        &settings.metrics,
        client,
        metrics::Sources::new(context.clone(), metrics.clone(), health.clone()),
    )
    .await?;

    let cdi_check = settings.checks_cdi.then(|| Arc::new(CdiCheck::new(host.clone())));
    supervisor::spawn("the first CDI check", warn_if_cdi_is_off(cdi_check.clone(), context.clone()));
    let statuses = Arc::new(StatusWriter::new(context.clone()));
    supervisor::spawn("the writer of claims' status", statuses.clone().run());

    let (repairer, samples) = (
        Arc::new(Repairer::new(context.clone(), settings.repair, metrics.clone())),
        watch::Sender::default(),
    );
    let watcher = fault_list.zip(settings.health.clone()).map(|(fault_list, settings)| Watcher {
        context: context.clone(),
        fault_list,
        settings,
        confirmed_at,
        checked,
        overrides: overrides.clone(),
        metrics: metrics.clone(),
        resets: repairer.resets(),
        samples: samples.clone(),
    });
    let device_wait_time = settings.device_wait_time;
    let preparer =
        Preparer { context: context.clone(), device_wait_time, cdi_check, statuses: statuses.clone() };
    let client = client.clone();
    let owner = Owner {
        settings,
        client,
        context,
        statuses,
        publisher,
        overrides,
        retention,
        takeover,
        watcher,
        enforcement,
        repairer,
        samples,
        idle: metrics.idle.clone(),
    };
    Ok((Service { preparer, metrics, health }, owner))
}

/// Warns that the container runtime has CDI off before any pod fails for that reason, but only on a node with GPUs.
async fn warn_if_cdi_is_off(check: Option<Arc<CdiCheck>>, context: Arc<Context>) -> Option<()> {
    context.states.clone().wait_for(|state| state.ready().is_some()).await.map(drop).ok()?;
    check?.refusal().await.map(|refusal| context.events.warn("CdiIsOff", &refusal))
}
