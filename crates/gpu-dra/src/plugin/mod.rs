//! `gpu-dra plugin`: joins the parts, and runs until it is told to stop.

mod containerd;
mod labels;
mod layouts;
mod monitor;
mod owner;
mod repartition;
mod retention;
mod upkeep;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use cdi::SpecDir;
use kubelet_plugin::{Claims, OwnNode, Publisher, Server, ServerConfig};
pub use monitor::NodeState;
use tokio::net::TcpListener;

use self::layouts::{Layouts, Policy};
use self::monitor::Monitor;
use self::owner::Owner;
use self::retention::Retention;
use crate::claims::{ClaimFiles, Ledger, Preparer};
use crate::cli::PluginOptions;
use crate::node::Scanner;
use crate::runtime::{self, Stop};
use crate::specs::BaseSpec;
use crate::{DRIVER_NAME, Fatal};

pub fn run(options: PluginOptions) -> Result<(), Fatal> {
    options.logging.start();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = options.node_name, "starting");
    for gate in options.feature_gates.unsupported() {
        tracing::warn!("the feature gate {gate} is on, but this release lacks that feature");
    }
    runtime::run(async |stop| serve(options, stop).await)
}

async fn serve(options: PluginOptions, stop: Stop) -> Result<(), Fatal> {
    let client = runtime::connect(options.kubeconfig.as_deref()).await?;
    let (name, directory) = (&options.node_name, options.plugin_directory());
    let (ledger, specs) = (Ledger::open(&directory)?, SpecDir::new(&options.cdi_root, options.cdi_format));
    let nvml = options.node.nvml().taking_turns_in(ledger.lock_directory());
    let scanner = Scanner::new(&options.node, &options.volume_root(), nvml)?;
    let retention =
        Arc::new(Retention::new(directory.join("retired"), scanner.store_directory(), ledger.clone()));
    let base = BaseSpec::new(specs.clone(), ledger.clone());
    let files = Arc::new(ClaimFiles { ledger: ledger.clone(), specs, base, kernel: options.node.kernel() });
    let node = Monitor { scanner, files: files.clone(), retention: retention.clone() }.start()?;

    let claims = Claims::new(client.clone(), Duration::from_secs(options.kube_api_timeout));
    let own_node = OwnNode::watch(&client, DRIVER_NAME, name);
    let on_demand = options.feature_gates.dynamic_mig();
    let preparer = Preparer {
        node_name: name.clone(),
        on_demand,
        claims: claims.clone(),
        own_node: own_node.clone(),
        node: node.clone(),
        files: files.clone(),
    };
    let config = ServerConfig {
        driver_name: DRIVER_NAME.into(),
        registry_directory: options.kubelet_registrar_directory_path.clone(),
        plugin_directory: directory,
    };
    let server = Server::start(&config, Arc::new(preparer))?;
    if let Some(port) = options.probe_port() {
        tokio::spawn(kubelet_plugin::serve_probes(listen(port).await?, server.status()));
    }

    let host_proc = options.node.through_host_root("/proc".as_ref());
    tokio::spawn(containerd::warn_if_cdi_is_off(client.clone(), options.node_name.clone(), host_proc));

    let publisher = Publisher::new(&client, DRIVER_NAME, name);
    let layouts = Layouts {
        policy: Policy { on_demand, options: options.mig.clone() },
        node_name: name.clone(),
        own_node,
        claims,
        ledger,
        published: publisher.published(),
    };
    let labels_clique = options.gpu_clique_label_enabled;
    let owner = Owner { server: server.status(), publisher, layouts, labels_clique, files, retention };
    let outcome = stop.or_failure_of(owner.run(node)).await;
    server.shutdown().await;
    outcome
}

/// On both address families, or on IPv4 where the kernel has no IPv6.
async fn listen(port: u16) -> Result<TcpListener, Fatal> {
    let addresses =
        [IpAddr::V6(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()].map(|ip| SocketAddr::new(ip, port));
    let listener = TcpListener::bind(&addresses[..])
        .await
        .map_err(|cause| format!("cannot listen on port {port}: {cause}"))?;
    tracing::info!(port = listener.local_addr()?.port(), "serving probes");
    Ok(listener)
}
