//! `gpu-dra clean-node`: removes what the plugin has left on a node. An uninstall runs it in the plugin's place.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use kubelet_plugin::OwnNode;
use node::HOOK_FILE;
use node::specs::names;
use process::Fatal;
use store::Store;
use tokio::time::{Instant, sleep, timeout};

use crate::settings::Settings;
use crate::{enforcement, repair};

/// The kubelet copies this file into the container's status, where the uninstall reads it.
const TERMINATION_LOG: &str = "/dev/termination-log";
const NODE_LIMIT: Duration = Duration::from_secs(10);
const MPS_STOP_LIMIT: Duration = Duration::from_secs(40);

/// The plugin's entries in the volume root. They are removed by name, since the directory may hold other files.
const IN_VOLUME_ROOT: [&str; 5] =
    [node::VOLUMES, node::MPS_DAEMONS, HOOK_FILE, enforcement::HOOK_FILE, hook::PROGRAM];

pub fn clean_node(settings: &Settings) -> Result<(), Fatal> {
    run_and_report(clean(settings))
}

/// Runs a clean-up, and tells the uninstall what had to stay.
pub fn run_and_report(clean: impl Future<Output = Result<Option<String>, Fatal>>) -> Result<(), Fatal> {
    process::run(async |stop| {
        let kept = stop.or_outcome_of(clean).await.ok_or("stopped before the node was clean")??;
        tracing::info!("{}", kept.as_deref().unwrap_or("the node is clean"));
        if let Some(kept) = kept.filter(|_| Path::new(TERMINATION_LOG).exists()) {
            fs::write(TERMINATION_LOG, kept)?;
        }
        Ok(())
    })
}

/// Cleans the node. Returns a message if something had to stay, with the reason.
async fn clean(settings: &Settings) -> Result<Option<String>, Fatal> {
    let Settings { store, volume_root, host, .. } = settings;
    let directory = &store.directory;
    // The kubelet restarts this command until the pod is deleted. Do nothing on a clean node, since a run that is
    // interrupted would leave new files behind.
    if Store::ENTRIES.iter().all(|name| !directory.join(name).exists()) {
        return Ok(None);
    }
    store.create()?;
    let _no_plugin = store.locks.ownership().await?;
    enforcement::remove_rules(host)?;
    let client = process::cluster::connect(settings.kubeconfig.as_deref()).await?;
    let own_node = OwnNode::watch(&client, store.driver.0, &settings.node_name);
    if settings.labels_clique {
        own_node.set_labels(&BTreeMap::new()).await?;
    }
    let cleared =
        timeout(NODE_LIMIT, repair::clear_node(&own_node, settings.reboot_sentinel.as_deref())).await;
    cleared
        .unwrap_or(vec!["cannot read this Node".into()])
        .iter()
        .for_each(|failure| tracing::warn!("{failure}"));
    if own_node
        .metadata
        .borrow()
        .as_ref()
        .is_some_and(|own| own.annotations.contains_key(api::cluster::withheld::ANNOTATION))
    {
        crate::withheld::write(&own_node, &[]).await?;
    }
    if let Some(reason) = reason_to_keep(store, &host.kernel())? {
        return Ok(Some(format!("{reason}, so the records, specs and volumes stay")));
    }

    let daemons = settings.mps_daemons();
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
    settings.specs.remove(&names::base_file(store.driver))?;
    let files = IN_VOLUME_ROOT.map(|name| volume_root.join(name));
    files
        .into_iter()
        .chain(Store::ENTRIES.map(|name| directory.join(name)))
        .try_for_each(|path| remove(&path))?;
    Ok(None)
}

fn reason_to_keep(store: &Store, kernel: &nvidia::Kernel) -> Result<Option<String>, Fatal> {
    let claims = store.claims.uids()?.len();
    let is_changed = |gpu: &String| {
        store.mig_modes.is_ours(gpu)
            || store.saved_settings.get(gpu, || kernel.driver_load()) != Default::default()
    };
    let is_being_reset =
        |gpu: &String| store.repairs.is_under_way(gpu, &kernel.driver_load()).unwrap_or(false);
    Ok(if node::host::sockets::go_driver(&store.directory)?.is_some() || store.takeover.is_due() {
        Some("the node is still the Go driver's".into())
    } else if claims > 0 {
        Some(format!("{claims} claims are still prepared"))
    } else if let Some(gpu) = store.vfio_bindings.all(|| kernel.boot_id().unwrap_or_default())?.keys().next()
    {
        Some(format!("the GPU at {gpu} is not yet back from VFIO"))
    } else if let Some(gpu) = store.repairs.gpus()?.into_iter().find(is_being_reset) {
        Some(format!("{gpu} has not got its partitions and settings back after a reset"))
    } else {
        store
            .claims
            .indexed_gpus()?
            .into_iter()
            .find(is_changed)
            .map(|gpu| format!("{gpu} still has a claim's MIG mode or settings"))
    })
}

pub fn remove(path: &Path) -> Result<(), String> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(cause) if cause.kind() != ErrorKind::NotFound => {
            Err(format!("cannot remove {}: {cause}", path.display()))
        }
        _ => Ok(()),
    }
}
