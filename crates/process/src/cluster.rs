//! Connects to the API server, and keeps live, reduced copies of watched objects.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::Path;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::supervisor::{self, Fatal};

const RETRY: Duration = Duration::from_secs(3);

/// Without a `kubeconfig`, it uses `$KUBECONFIG` or the pod's service account.
pub async fn connect(kubeconfig: Option<&Path>) -> Result<kube::Client, Fatal> {
    Ok(kubelet_plugin::connect(kubeconfig)
        .await
        .map_err(|cause| format!("no access to a cluster: {cause}"))?)
}

/// A live copy of watched objects. It is `None` while it may be stale: before the first full list, and from a failure
/// until the next full list.
pub type Mirror<T> = watch::Receiver<Option<BTreeMap<String, T>>>;

/// Watches objects and keeps what `extract` returns for each, by UID. Receivers are woken only when that changes, and
/// the watch ends when the last receiver is dropped.
pub fn mirror<K, T>(
    api: Api<K>,
    fields: &str,
    extract: impl Fn(K) -> Option<T> + Send + Sync + 'static,
) -> Mirror<T>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: PartialEq + Send + Sync + 'static,
{
    mirror_by(api, fields, |object| object.uid().unwrap_or_default(), extract)
}

/// Like [`mirror`], but with a custom key.
pub fn mirror_by<K, T>(
    api: Api<K>,
    fields: &str,
    key: fn(&K) -> String,
    extract: impl Fn(K) -> Option<T> + Send + Sync + 'static,
) -> Mirror<T>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: PartialEq + Send + Sync + 'static,
{
    let (copy, mirror) = watch::channel(None);
    let fields = fields.to_owned();
    supervisor::spawn("a watch", async move {
        let keep_up = async {
            loop {
                // Start a new watch each time: the old one might resume without a list, and so never show that it has
                // caught up.
                if let Err(error) = follow(api.clone(), &fields, key, &extract, &copy).await {
                    tracing::warn!("the watch on {} starts again: {error}", K::plural(&()));
                }
                copy.send_replace(None);
                tokio::time::sleep(RETRY).await;
            }
        };
        tokio::select! { () = keep_up => {}, () = copy.closed() => {} }
    });
    mirror
}

/// Fills `copy` from one watch, until the watch fails.
async fn follow<K, T>(
    api: Api<K>,
    fields: &str,
    key: fn(&K) -> String,
    extract: impl Fn(K) -> Option<T>,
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
            // `kubelet_plugin::watch` never sends this event.
            Event::Init => {}
            Event::InitApply(object) => listed.extend(Some(key(&object)).zip(extract(object))),
            Event::InitDone => drop(copy.send_replace(Some(std::mem::take(&mut listed)))),
            Event::Apply(object) => set(key(&object), extract(object)),
            Event::Delete(object) => set(key(&object), None),
        }
    }
    Ok(())
}
