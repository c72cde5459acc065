//! Follows the overrides on the Node object. A copy on disk is used while the API server is unreachable.

use std::time::Duration;

use kubelet_plugin::OwnNode;
use model::overrides::NodeOverrides;
use process::supervisor;
use store::Store;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

const FIRST_READ_LIMIT: Duration = Duration::from_secs(3);

/// Reads the copy on disk. A missing or damaged copy gives no overrides.
pub fn stored(store: &Store) -> NodeOverrides {
    store.overrides.read().ok().flatten().unwrap_or_default()
}

/// The receiver holds `None` until the Node has been read, or `FIRST_READ_LIMIT` has passed.
pub fn follow(mut own_node: OwnNode, store: Store) -> watch::Receiver<Option<NodeOverrides>> {
    let (latest, overrides) = watch::channel(None);
    supervisor::spawn("the watch on the Node", async move {
        let mut saved = stored(&store);
        let _ = tokio::time::timeout(FIRST_READ_LIMIT, own_node.metadata.wait_for(Option::is_some)).await;
        loop {
            let now = own_node
                .metadata
                .borrow_and_update()
                .as_ref()
                .map_or_else(|| saved.clone(), NodeOverrides::of);
            if now != saved {
                let (file, copy) = (store.overrides.clone(), now.clone());
                match spawn_blocking(move || file.write(&copy)).await {
                    Ok(Ok(())) => saved = now.clone(),
                    Ok(Err(cause)) => {
                        tracing::warn!("a start without the API server would use older settings: {cause}")
                    }
                    Err(_stopping) => return,
                }
            }
            latest.send_if_modified(|known| known.replace(now) != *known);
            if own_node.metadata.changed().await.is_err() {
                return;
            }
        }
    });
    overrides
}
