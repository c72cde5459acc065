//! `gpu-dra clean-node`: removes what the plugin has left on a node. An uninstall runs it in the plugin's place.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use cdi::SpecDir;
use kubelet_plugin::OwnNode;
use tokio::time::{Instant, sleep};

use super::enforcement;
use crate::claims::{Ledger, MPS_DIRECTORY};
use crate::cli::PluginOptions;
use crate::node::HOOK_FILE;
use crate::{DRIVER_NAME, Fatal, runtime, specs};

/// The kubelet copies it into the container's status, where the uninstall reads it.
const TERMINATION_LOG: &str = "/dev/termination-log";
const MPS_STOP_LIMIT: Duration = Duration::from_secs(40);

/// By name, since both directories may hold others' files.
const IN_VOLUME_ROOT: [&str; 5] =
    ["volumes", MPS_DIRECTORY, HOOK_FILE, enforcement::HOOK_FILE, hook::PROGRAM];
const IN_PLUGIN_DIRECTORY: [&str; 15] = [
    "adopted.json",
    "checkpoint.json",
    "claims",
    "damaged",
    "device-plugin.json",
    "ended",
    "faults.json",
    "holders",
    "kernel-log.json",
    "mig",
    "pu.lock",
    "retired",
    "settings",
    "wishes.json",
    "locks",
];

pub fn run(options: PluginOptions) -> Result<(), Fatal> {
    options.logging.start();
    runtime::run(async |stop| {
        let kept = stop.or_outcome_of(clean(&options)).await.ok_or("stopped before the node was clean")??;
        tracing::info!("{}", kept.as_deref().unwrap_or("the node is clean"));
        if let Some(kept) = kept.filter(|_| Path::new(TERMINATION_LOG).exists()) {
            fs::write(TERMINATION_LOG, kept)?;
        }
        Ok(())
    })
}

/// Returns what had to stay, and why.
async fn clean(options: &PluginOptions) -> Result<Option<String>, Fatal> {
    let (directory, volume_root) = (options.plugin_directory(), options.volume_root());
    // The kubelet runs this again until the pod is deleted, and a run that is cut short would leave new files.
    if IN_PLUGIN_DIRECTORY.iter().all(|name| !directory.join(name).exists()) {
        return Ok(None);
    }
    let ledger = Ledger::open(&directory)?;
    let _no_plugin = ledger.lock_ownership().await?;
    enforcement::remove_rules(&options.node)?;
    if options.gpu_clique_label_enabled {
        let client = runtime::connect(options.kubeconfig.as_deref()).await?;
        OwnNode::watch(&client, DRIVER_NAME, &options.node_name).set_labels(&BTreeMap::new()).await?;
    }
    if let Some(reason) = reason_to_keep(&ledger, &directory, &options.node.kernel())? {
        return Ok(Some(format!("{reason}, so the records, specs and volumes stay")));
    }

    let daemons = options.node.mps_directory(&volume_root.join(MPS_DIRECTORY));
    let deadline = Instant::now() + MPS_STOP_LIMIT;
    while daemons.is_supervised()? {
        if Instant::now() >= deadline {
            return Err("the MPS pod is still running".into());
        }
        sleep(Duration::from_millis(100)).await;
    }
    for id in daemons.ids()? {
        daemons.withdraw(&id).and_then(|()| daemons.wait_until_gone(&id, MPS_STOP_LIMIT))?;
    }
    SpecDir::new(&options.cdi_root, options.cdi_format).remove(&specs::base_file_name())?;
    let files = IN_VOLUME_ROOT.map(|name| volume_root.join(name));
    files
        .into_iter()
        .chain(IN_PLUGIN_DIRECTORY.map(|name| directory.join(name)))
        .try_for_each(|path| remove(&path))?;
    Ok(None)
}

fn reason_to_keep(
    ledger: &Ledger,
    directory: &Path,
    kernel: &nvidia::Kernel,
) -> Result<Option<String>, Fatal> {
    let claims = ledger.uids()?.len();
    let is_changed = |gpu: &String| {
        ledger.mode_is_ours(gpu)
            || ledger.earlier_settings(gpu, || kernel.driver_load()) != Default::default()
    };
    Ok(if crate::device_plugins::go_driver(directory)?.is_some() || ledger.awaits_takeover() {
        Some("the node is still the Go driver's".into())
    } else if claims > 0 {
        Some(format!("{claims} claims are still prepared"))
    } else {
        ledger
            .indexed_gpus()?
            .into_iter()
            .find(is_changed)
            .map(|gpu| format!("{gpu} still has a claim's MIG mode or settings"))
    })
}

fn remove(path: &Path) -> Result<(), String> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(cause) if cause.kind() != ErrorKind::NotFound => {
            Err(format!("cannot remove {}: {cause}", path.display()))
        }
        _ => Ok(()),
    }
}
