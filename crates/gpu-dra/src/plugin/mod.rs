//! `gpu-dra plugin`: joins the parts, and runs until it is told to stop.

pub mod clean_up;
mod enforcement;
mod health;
mod labels;
mod layouts;
mod maintenance;
mod metrics;
mod migration;
mod mps_pod;
mod owner;
mod pool;
mod repartition;
mod rescan_schedule;
mod retention;
mod rollout;
mod scan_loop;
mod service;
mod takeover;
mod upkeep;

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cdi::SpecDir;
use kubelet_plugin::{Claims, Events, OwnNode, Publisher, Server, ServerConfig, Status};
use tokio::net::TcpListener;
use tokio::sync::watch;

use self::enforcement::Enforcement;
use self::health::{FaultList, Watcher};
use self::layouts::{Layouts, Policy};
use self::metrics::Metrics;
use self::mps_pod::MpsPod;
use self::owner::Owner;
use self::pool::PoolBuilder;
use self::rescan_schedule::RescanSchedule;
use self::retention::Retention;
use self::scan_loop::ScanLoop;
use self::service::Service;
use self::takeover::Takeover;
use crate::claims::containers::Containers;
use crate::claims::{ClaimFiles, Ledger, MPS_DIRECTORY, Preparer, SharingPolicy};
use crate::cli::{MpsForShares, PluginOptions};
use crate::device_plugins::DevicePluginFinder;
use crate::faults::{Checked, Faults};
use crate::host::cri::CdiCheck;
use crate::host::pod_logs::POD_LOGS;
use crate::node::{HOOK_FILE, NodeState, Scanner};
use crate::overrides::NodeOverrides;
use crate::runtime::{self, Stop, spawn_vital};
use crate::specs::BaseSpec;
use crate::{DRIVER_NAME, Fatal};

pub fn run(options: PluginOptions) -> Result<(), Fatal> {
    options.logging.start();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = options.node_name, "starting");
    for gate in options.feature_gates.unsupported() {
        tracing::warn!("the feature gate {gate} is on, but this release lacks that feature");
    }
    if options.sharing.mps_for_shares != MpsForShares::Off && !options.feature_gates.mps() {
        return Err("--mps-for-shares needs the feature gate MPSSupport=true".into());
    }
    runtime::run(async |stop| serve(&options, stop).await)
}

async fn serve(options: &PluginOptions, stop: Stop) -> Result<(), Fatal> {
    let client = runtime::connect(options.kubeconfig.as_deref()).await?;
    let ledger = Ledger::open(&options.plugin_directory())?;
    let events = Events::start(&client, DRIVER_NAME, &options.node_name);
    let status = watch::Sender::<Option<Status>>::new(None);
    if let Some(port) = options.probe_port() {
        spawn_vital(
            "the probes",
            kubelet_plugin::serve_probes(listen("probes", None, port).await?, status.subscribe()),
        );
    }
    let takeover = Takeover {
        plugin_directory: options.plugin_directory(),
        registry_directory: options.kubelet_registrar_directory_path.clone(),
        on_demand: options.feature_gates.dynamic_mig(),
        ledger: ledger.clone(),
        events: events.clone(),
    };

    // Both outlast the work, so that calls under way can finish.
    let (mut server, mut _go_driver_lock) = (None, None);
    let work = async {
        _go_driver_lock = Some(takeover.wait_until_it_has_stopped().await?);
        let (service, owner) = assemble(options, &client, takeover).await?;
        let config = ServerConfig {
            driver_name: DRIVER_NAME.into(),
            registry_directory: options.kubelet_registrar_directory_path.clone(),
            plugin_directory: options.plugin_directory(),
        };
        let started = server.insert(Server::start(&config, Arc::new(service))?).status();
        status.send_replace(Some(started.clone()));
        owner.run(started).await as Result<Infallible, Fatal>
    };
    let outcome = stop.or_failure_of(work).await;
    if let Some(server) = server {
        let is_last = !server.has_a_peer();
        server.shutdown().await;
        let held = ledger.uids().map_or(0, |uids| uids.len());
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

/// Starts what every instance runs, and returns what the kubelet calls and what only the owner does.
async fn assemble(
    options: &PluginOptions,
    client: &kube::Client,
    takeover: Takeover,
) -> Result<(Service, Owner), Fatal> {
    let (name, directory, gates) = (&options.node_name, options.plugin_directory(), &options.feature_gates);
    let (ledger, events) = (takeover.ledger.clone(), takeover.events.clone());
    let (own_node, metrics) = (OwnNode::watch(client, DRIVER_NAME, name), Arc::new(Metrics::new()));
    let overrides = NodeOverrides::follow(own_node.clone(), directory.join("wishes.json"));
    let fault_list = gates.health_check().then(|| FaultList::open(directory.join("faults.json")));
    let faults = fault_list.as_ref().map_or_else(|| watch::channel(Faults::default()).1, FaultList::faults);

    let enforcement = Enforcement::new(options, client, metrics.clone());
    let nvml = options.node.nvml().locking_in(ledger.lock_directory());
    let scanner = Scanner::new(&options.node, &options.volume_root(), nvml)?;
    let publisher = Publisher::new(client, DRIVER_NAME, name).reporting_to(events.clone());
    let scanner =
        rollout::wait_for_a_driver(options, scanner, &publisher, fault_list.as_ref(), &events).await?;
    if ledger.uids().is_ok_and(|claims| !claims.is_empty()) {
        // The first look tries again, and reports a failure.
        let _ = scanner.install_hook();
    }
    let retention =
        Arc::new(Retention::new(directory.join("retired"), scanner.store_directory(), ledger.clone()));
    let specs = SpecDir::new(&options.cdi_root, options.cdi_format);
    let files = Arc::new(ClaimFiles {
        ledger: ledger.clone(),
        base: BaseSpec::new(specs.clone(), ledger.clone(), enforcement.hook()),
        hook: enforcement.hook(),
        setup_hook: options.volume_root().join(HOOK_FILE),
        specs,
        daemons: options.node.mps_directory(&options.volume_root().join(MPS_DIRECTORY)),
        mps_across_namespaces: options.sharing.mps_share_across_namespaces,
        faults: faults.clone(),
        device_plugins: (!options.ignore_device_plugins)
            .then(|| Arc::new(DevicePluginFinder::new(&options.node, &directory, overrides.clone()))),
        kernel: options.node.kernel(),
        events: events.clone(),
    });
    let confirmed_at = watch::Sender::new(Instant::now());
    let scan_loop = ScanLoop {
        scanner,
        files: files.clone(),
        retention: retention.clone(),
        takeover: takeover.clone(),
        overrides: overrides.clone(),
        faults: faults.clone(),
        schedule: RescanSchedule::new(confirmed_at.subscribe()),
    };
    let states = scan_loop.start()?;
    let health =
        health::report(name.clone(), gates.dynamic_mig(), ledger.clone(), states.clone(), faults.clone());

    let containers = Containers {
        proc: options.node.through_host_root("/proc".as_ref()),
        kubelet_state: options.node.through_host_root(&options.kubelet_state()),
        pod_logs: options.node.resolve_on_host(POD_LOGS.as_ref()),
    };
    let sources = metrics::Sources {
        node_name: name.clone(),
        metrics: metrics.clone(),
        ledger: ledger.clone(),
        states: states.clone(),
        faults: faults.clone(),
        health: health.clone(),
        meter: Arc::new(metrics::Meter::new(containers.clone())),
        kubepods: enforcement.hook().root,
    };
    serve_metrics(options, client, sources).await?;
    let cdi_check = (!options.skip_cdi_check).then(|| Arc::new(CdiCheck::new(options.node.clone())));
    tokio::spawn(warn_if_cdi_is_off(cdi_check.clone(), states.clone(), events.clone()));

    let claims = Claims::new(client.clone(), Duration::from_secs(options.kube_api_timeout));
    let checked =
        watch::Sender::new(if fault_list.is_some() { Checked::default() } else { Checked::Elsewhere });
    let layouts = Layouts {
        policy: Policy { on_demand: gates.dynamic_mig(), options: options.mig.clone() },
        node_name: name.clone(),
        own_node: own_node.clone(),
        claims: claims.clone(),
        ledger,
        events: events.clone(),
        published: publisher.published(),
        device_plugins: files.device_plugins.clone(),
    };
    let watcher = fault_list.map(|fault_list| Watcher {
        fault_list,
        options: options.health.clone(),
        kernel: options.node.kernel(),
        checked: checked.clone(),
        node_name: name.clone(),
        states: states.clone(),
        confirmed_at,
        overrides: overrides.clone(),
        events,
        metrics: metrics.clone(),
    });
    let preparer = Arc::new(Preparer {
        node_name: name.clone(),
        on_demand: gates.dynamic_mig(),
        device_wait_time: Duration::from_secs(options.device_wait_time),
        sharing: SharingPolicy {
            allows_time_slicing: gates.time_slicing(),
            allows_mps: gates.mps(),
            on_demand: gates.dynamic_mig(),
            shares: options.shares(),
            mps_for_shares: options.sharing.mps_for_shares,
            daemons: files.daemons.clone(),
        },
        claims,
        statuses: Default::default(),
        containers,
        cdi_check,
        own_node,
        node: states,
        checked: checked.subscribe(),
        files,
    });
    spawn_vital("the writer of claims' status", preparer.clone().write_statuses());
    let pool_builder = PoolBuilder {
        policy: layouts.policy.clone(),
        shares: options.shares(),
        device_plugin_grace: Duration::from_secs(options.device_plugin_grace_time.into()),
        overrides,
    };
    let labels_clique = options.gpu_clique_label_enabled;
    let service = Service { preparer: preparer.clone(), metrics, health };
    let mps_pod = options.mps_daemonset.clone().map(|daemon_set| MpsPod {
        client: client.clone(),
        daemon_set,
        checksum: options.mps_pod_checksum.clone(),
        node_name: name.clone(),
        daemons: preparer.files.daemons.clone(),
        events: preparer.files.events.clone(),
    });
    let owner = Owner {
        client: client.clone(),
        mps_pod,
        removes_device_plugin_resources: options.remove_device_plugin_resources,
        go_driver_namespaces: options.go_driver_namespaces.clone(),
        preparer,
        publisher,
        pool_builder,
        layouts,
        labels_clique,
        retention,
        takeover,
        watcher,
        enforcement,
    };
    Ok((service, owner))
}

async fn serve_metrics(
    options: &PluginOptions,
    client: &kube::Client,
    sources: metrics::Sources,
) -> Result<(), Fatal> {
    let (name, options) = (&options.node_name, &options.metrics);
    let endpoint = |tls| metrics::Endpoint {
        path: options.metrics_path.clone(),
        sources: sources.clone(),
        is_open: options.anonymous_tenant_labels,
        tls,
    };
    if let Some((address, port)) = options.http_endpoint.0 {
        spawn_vital("the metrics endpoint", endpoint(None).serve(listen("metrics", address, port).await?));
    }
    if let Some((address, port)) = options.https_endpoint.0 {
        let certificate = metrics::Certificate::new(options.metrics_tls_directory.as_deref(), name)?;
        let endpoint = endpoint(Some((certificate, metrics::Reviewer::new(client, name))));
        spawn_vital("the TLS endpoint", endpoint.serve(listen("metrics over TLS", address, port).await?));
    }
    Ok(())
}

/// Before any pod runs into it, and only on a node that has GPUs.
async fn warn_if_cdi_is_off(
    check: Option<Arc<CdiCheck>>,
    mut states: watch::Receiver<NodeState>,
    events: Events,
) -> Option<()> {
    states.wait_for(|state| state.ready().is_some()).await.map(drop).ok()?;
    check?.refusal().await.map(|refusal| events.warn("CdiIsOff", &refusal))
}

/// Without an address, on both families, or on IPv4 where the kernel has no IPv6.
async fn listen(what: &str, address: Option<IpAddr>, port: u16) -> Result<TcpListener, Fatal> {
    let any = vec![IpAddr::V6(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let addresses: Vec<_> =
        address.map_or(any, |one| vec![one]).into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
    let listener = TcpListener::bind(&addresses[..])
        .await
        .map_err(|cause| format!("cannot listen on port {port}: {cause}"))?;
    tracing::info!(port = listener.local_addr()?.port(), "serving {what}");
    Ok(listener)
}
