//! A live copy of the little that the controller needs from one kind of object.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::Event;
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
    let start = move || kubelet_plugin::watch(api.clone(), &fields).boxed();
    let mut events = start();
    tokio::spawn(async move {
        let mut listed = BTreeMap::new();
        let set = |uid: String, value: Option<T>| {
            copy.send_if_modified(|all: &mut Option<BTreeMap<_, _>>| match (all, value) {
                (Some(all), Some(value)) if all.get(&uid) != Some(&value) => {
                    all.insert(uid, value);
                    true
                }
                (Some(all), None) => all.remove(&uid).is_some(),
                _ => false,
            });
        };
        while let Some(event) = tokio::select! { event = events.next() => event, () = copy.closed() => None }
        {
            match event {
                Ok(Event::InitApply(object)) => listed.extend(object.uid().zip(extract(object))),
                Ok(Event::InitDone) => drop(copy.send_replace(Some(std::mem::take(&mut listed)))),
                Ok(Event::Apply(object)) => set(object.uid().unwrap_or_default(), extract(object)),
                Ok(Event::Delete(object)) => set(object.uid().unwrap_or_default(), None),
                Ok(Event::Init) => listed.clear(),
                Err(error) => {
                    listed.clear();
                    copy.send_replace(None);
                    tracing::warn!("a watch starts again: {error}");
                    // The old watch might resume with no new list, and so never show that it has caught up.
                    tokio::time::sleep(RETRY).await;
                    events = start();
                }
            }
        }
    });
    mirror
}
