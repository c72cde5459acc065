//! `gpu-dra doctor`: why this node does not hand out GPUs. It changes nothing on the node.

mod api_server;
mod bundle;
mod cluster;
mod driver;
mod finding;
mod gpus;
mod kubelet;
mod other_drivers;
mod records;
mod runtime;
mod specs;
mod volume;

use std::path::PathBuf;

use driver_volume::{Driver, NotFound, Stamp};
use kube::ResourceExt;
use kubelet_plugin::NodeMetadata;

use self::api_server::Answers;
use self::finding::Report;
use super::local::Local;
use super::{Output, print, text};
use crate::Fatal;
use crate::cli::{NodeOptions, PlaceOptions, absolute};
use crate::host::cri::Cdi;
use crate::overrides::NodeOverrides;

#[derive(clap::Args)]
pub struct Options {
    /// This node's name in the cluster [default: its host name]
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    places: PlaceOptions,
    /// A kubeconfig file [default: $KUBECONFIG, else ~/.kube/config, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where the kubelet looks for plugins
    #[arg(long, env = "KUBELET_REGISTRAR_DIRECTORY_PATH", value_name = "DIR", value_parser = absolute)]
    #[arg(default_value = "/var/lib/kubelet/plugins_registry")]
    kubelet_registrar_directory_path: PathBuf,
    /// Where the plugin writes CDI specs [default: /var/run/cdi or /etc/cdi, whichever has them]
    #[arg(long, env = "CDI_ROOT", value_name = "DIR")]
    cdi_root: Option<PathBuf>,
    /// Seconds that the API server gets for each answer
    #[arg(long, env = "KUBE_API_TIMEOUT", default_value_t = 10, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=40))]
    kube_api_timeout: u64,
    /// Also save what a maintainer needs, with no secrets or tenants' names; - prints that instead of the findings
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// How the findings are written
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: Output,
}

pub fn run(options: &Options) -> Result<(), Fatal> {
    let mut local = Local::open(&options.node, &options.places)?;
    let host_name = || rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    let node_name = options.node_name.clone().unwrap_or_else(host_name);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let answers = runtime.block_on(Answers::gather(options, &node_name));
    // The plugin's copy is stale while no plugin runs.
    if let Ok(Answers { node: Ok(node), .. }) = &answers {
        let (labels, annotations) = (node.labels().clone(), node.annotations().clone());
        local.overrides = NodeOverrides::of(&NodeMetadata { labels, annotations, ..Default::default() });
    }

    let cdi = runtime.block_on(Cdi::ask(&options.node, &mut Stamp::default())).unwrap_or_default();
    let found = local.node.search().find();
    let report = examine(options, &local, &found, &node_name, &answers, cdi);
    if let Some(path) = &options.bundle {
        let bundle = text::json(&bundle::gather(&local, &found, &answers, &report))?;
        if path == "-" {
            return print(&bundle);
        }
        std::fs::write(path, bundle).map_err(|cause| {
            format!("cannot write {}: {cause}; in the plugin's pod, use `--bundle -`", path.display())
        })?;
    }
    match options.output {
        Output::Json => print(&text::json(&report)?)?,
        Output::Text => print(&report.to_text())?,
    }
    if report.failures == 0 {
        Ok(())
    } else {
        Err(format!("found {}", text::counted(report.failures, "failure")).into())
    }
}

/// From the hardware up, so that the first failure is likely the cause of the others.
fn examine(
    options: &Options,
    local: &Local<'_>,
    found: &Result<Driver, Box<NotFound>>,
    node_name: &str,
    answers: &api_server::Access,
    cdi: Option<Cdi>,
) -> Report {
    let driver = found.as_ref().ok();
    let volume = local.volume(driver);
    let gpus = local.library(volume.as_ref(), driver).and_then(|library| local.gpus(&library));
    let inventory = gpus.as_ref().and_then(|gpus| gpus.as_ref().ok()).map(|gpus| &gpus.inventory);
    let specs = specs::Specs::find(options.cdi_root.as_deref());
    let host_proc = local.node.through_host_root("/proc".as_ref());
    let runtimes = runtime::Runtimes::on(&host_proc, answers.as_ref().ok().and_then(Answers::node_info), cdi);
    Report::new([
        ("driver", driver::files(local, found, volume.as_ref())),
        ("nvml", gpus::nvml(local, gpus.as_ref())),
        ("health", gpus::health(local, inventory, node_name)),
        ("device-nodes", driver::device_nodes(local, driver, inventory)),
        ("volume", volume::volume(local, driver, volume.as_ref())),
        ("hook", volume::hook(local)),
        ("disk", volume::disk(local, driver, volume.as_ref())),
        ("runtime", runtimes.cdi(specs.base_file().as_deref())),
        ("specs", specs.check(local, inventory)),
        ("kubelet", kubelet::directories(options, &host_proc)),
        ("registration", kubelet::registration(options, local, answers)),
        ("cluster", cluster::versions(answers, node_name)),
        ("classes", cluster::classes(answers, local.ledger.is_some())),
        ("features", cluster::features(answers)),
        ("records", records::check(local)),
        ("device-plugin", other_drivers::device_plugin(local, inventory)),
        ("go-driver", other_drivers::go_driver(local)),
        ("legacy-runtime", other_drivers::legacy_runtime(local, &runtimes)),
    ])
}
