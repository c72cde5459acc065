//! `gpu-dra doctor`: finds out why a node does not hand out GPUs. It changes nothing on the node.

mod api_server;
mod bundle;
mod cluster;
mod domains;
mod driver;
mod enforcement;
mod finding;
mod gpus;
mod kubelet;
mod other_drivers;
mod passthrough;
mod records;
mod runtime;
mod settings;
mod specs;
mod volume;

use driver_volume::{Driver, NotFound, Stamp};
use kube::ResourceExt;
use kubelet_plugin::NodeMetadata;
use model::overrides::NodeOverrides;
use node::host::cri::Cdi;
use output::Fatal;
use output::{Output, print};

use self::api_server::Answers;
use self::finding::Report;
use super::local::Local;
use output::text;

pub use self::settings::Settings;

pub fn run(settings: &Settings, output: Output) -> Result<(), Fatal> {
    let mut local = Local::open(&settings.installation)?;
    let host_name = || rustix::system::uname().nodename().to_string_lossy().to_lowercase();
    let node_name = settings.node_name.clone().unwrap_or_else(host_name);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let answers = runtime.block_on(Answers::gather(settings, &node_name));
    // Prefer the Node's own overrides, since the copy on disk is stale while no plugin runs.
    if let Ok(Answers { node: Ok(node), .. }) = &answers {
        let (labels, annotations) = (node.labels().clone(), node.annotations().clone());
        local.overrides = NodeOverrides::of(&NodeMetadata { labels, annotations, ..Default::default() });
    }

    let cdi =
        runtime.block_on(Cdi::ask(&settings.installation.host, &mut Stamp::default())).unwrap_or_default();
    let found = local.host.search().find();
    let report = examine(settings, &local, &found, &node_name, &answers, cdi);
    if let Some(path) = &settings.bundle {
        let bundle = text::json(&bundle::gather(&local, &found, &answers, &report))?;
        if path == "-" {
            return print(&bundle);
        }
        std::fs::write(path, bundle).map_err(|cause| {
            format!("cannot write {}: {cause}; in the plugin's pod, use `--bundle -`", path.display())
        })?;
    }
    match output {
        Output::Json => print(&text::json(&report)?)?,
        Output::Text => print(&report.to_text())?,
    }
    report.outcome()
}

/// Runs the checks from the hardware up, so that the first failure is likely the cause of the others.
fn examine(
    settings: &Settings,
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
    let specs = specs::Specs::find(local.driver, settings.cdi_root.as_deref());
    let host_proc = local.host.through_host_root("/proc".as_ref());
    let runtimes = runtime::Runtimes::on(&host_proc, answers.as_ref().ok().and_then(Answers::node_info), cdi);
    let unless_only_for_vms = |findings| match passthrough::is_only_for_vms(settings) {
        true => vec![finding::note("not needed while every GPU is on VFIO")],
        false => findings,
    };
    Report::new([
        ("driver", unless_only_for_vms(driver::files(local, found, volume.as_ref()))),
        ("nvml", unless_only_for_vms(gpus::nvml(local, gpus.as_ref()))),
        ("passthrough", passthrough::vfio(settings, local)),
        ("fabric-partitions", passthrough::fabric_partitions(settings, local)),
        ("health", gpus::health(local, inventory, node_name)),
        ("mig-mode", gpus::mig_mode(settings, inventory, node_name)),
        ("device-nodes", unless_only_for_vms(driver::device_nodes(local, driver, inventory))),
        ("volume", unless_only_for_vms(volume::volume(local, driver, volume.as_ref()))),
        ("hook", unless_only_for_vms(volume::hook(local))),
        ("disk", volume::disk(local, driver, volume.as_ref())),
        ("runtime", runtimes.cdi(specs.base_file().as_deref())),
        ("specs", specs.check(local, inventory)),
        ("kubelet", kubelet::directories(settings, &host_proc)),
        ("registration", kubelet::registration(settings, local, answers)),
        ("cluster", cluster::versions(answers, node_name)),
        ("classes", cluster::classes(answers, local.used_store.is_some())),
        ("features", cluster::features(answers)),
        ("records", records::check(local)),
        ("enforcement", enforcement::check(settings)),
        ("compute-domains", domains::check(&settings.installation)),
        ("device-plugin", other_drivers::device_plugin(local, inventory)),
        ("go-driver", other_drivers::go_driver(local)),
        ("legacy-runtime", other_drivers::legacy_runtime(local, &runtimes)),
    ])
}
