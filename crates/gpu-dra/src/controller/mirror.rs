//! A live copy of the little that the controller needs from one kind of object.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

const RETRY: Duration = Duration::from_secs(3);

/// By UID. `None` while it may be stale: before the first full list, and from a failure to the next.
pub type Mirror<T> = watch::Receiver<Option<BTreeMap<String, T>>>;

/// Keeps what `extract` gives. It wakes its readers only when that changes, not for each node heartbeat.
pub fn mirror<K, T>(api: Api<K>, fields: &str, extract: fn(K) -> Option<T>) -> Mirror<T>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    T: PartialEq + Send + Sync + 'static,
{
    let (copy, mirror) = watch::channel(None);
    let fields = fields.to_owned();
    tokio::spawn(async move {
        let keep_up = async {
            loop {
                // A new watch each time: the old one might resume with no list, and never show that it has caught up.
                if let Err(error) = follow(api.clone(), &fields, extract, &copy).await {
                    tracing::warn!("a watch starts again: {error}");
                }
                copy.send_replace(None);
                tokio::time::sleep(RETRY).await;
            }
        };
        tokio::select! { () = keep_up => {}, () = copy.closed() => {} }
    });
    mirror
}

/// Fills `copy` from one watch, until that fails.
async fn follow<K, T>(
    api: Api<K>,
    fields: &str,
    extract: fn(K) -> Option<T>,
    copy: &watch::Sender<Option<BTreeMap<String, T>>>,
) -> watcher::Result<()>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    T: PartialEq,
{
    let set = |uid: String, value: Option<T>| {
        copy.send_if_modified(|all| match (all, value) {
            (Some(all), Some(value)) if all.get(&uid) != Some(&value) => {
                all.insert(uid, value);
                true
            }
            (Some(all), None) => all.remove(&uid).is_some(),
            _ => false,
        });
    };
    let (mut events, mut listed) = (kubelet_plugin::watch(api, fields).boxed(), BTreeMap::new());
    while let Some(event) = events.next().await {
        match event? {
            // `kubelet_plugin::watch` sends none.
            Event::Init => {}
            Event::InitApply(object) => listed.extend(object.uid().zip(extract(object))),
            Event::InitDone => drop(copy.send_replace(Some(std::mem::take(&mut listed)))),
            Event::Apply(object) => set(object.uid().unwrap_or_default(), extract(object)),
            Event::Delete(object) => set(object.uid().unwrap_or_default(), None),
        }
    }
    Ok(())
}
