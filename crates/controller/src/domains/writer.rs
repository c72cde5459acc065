//! Makes the controller's requests, and keeps a watch's delay from repeating one.

use std::collections::HashMap;
use std::fmt::Debug;
use std::time::{Duration, Instant};

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, Client, Resource, ResourceExt};
use kubelet_plugin::describe;
use model::domains::Shared;
use model::domains::names::DOMAIN_KEY;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::objects::{finalizer_patch, has_finalizer};

const REQUEST_LIMIT: Duration = Duration::from_secs(10);
/// How long a write may take to show in its watch, and the pause before a failed write is tried again.
const MEMORY: Duration = Duration::from_secs(5);

struct Attempt {
    at: Instant,
    outcome: Result<(), String>,
}

pub struct Writer {
    pub client: Client,
    /// The namespace of the ConfigMaps.
    namespace: String,
    attempts: HashMap<String, Attempt>,
    /// The failures since this was last emptied.
    pub failures: Vec<String>,
}

/// Names one version of an object.
pub fn version_of(object: &ObjectMeta) -> String {
    let [uid, version] =
        [&object.uid, &object.resource_version].map(|field| field.as_deref().unwrap_or_default());
    format!("{uid} {version}")
}

pub async fn request<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, String> {
    let answer = tokio::time::timeout(REQUEST_LIMIT, request).await.map_err(|_| "no answer in time")?;
    answer.map_err(|error| describe(&error))
}

pub fn title(object: &ObjectMeta) -> String {
    [&object.namespace, &object.name].map(|part| part.as_deref().unwrap_or_default()).join("/")
}

impl Writer {
    pub fn new(client: &Client, namespace: &str) -> Self {
        Self {
            client: client.clone(),
            namespace: namespace.into(),
            attempts: HashMap::new(),
            failures: Vec::new(),
        }
    }

    /// Sends a write, unless the same one was just sent. `what` completes "cannot", and `basis` names the version of
    /// the object that the write follows from.
    pub async fn write<T>(
        &mut self,
        what: &str,
        basis: &str,
        write: impl Future<Output = kube::Result<T>>,
    ) -> Result<(), String> {
        let key = format!("{what} {basis}");
        if self.attempts.get(&key).is_none_or(|attempt| attempt.at.elapsed() >= MEMORY) {
            let outcome = request(write).await.map(drop).map_err(|cause| format!("cannot {what}: {cause}"));
            self.attempts.insert(key.clone(), Attempt { at: Instant::now(), outcome });
        }
        self.attempts[&key].outcome.clone().inspect_err(|failure| self.failures.push(failure.clone()))
    }

    /// Takes one step towards an object's removal: the deletion, or after that the removal of the finalizer.
    pub async fn delete<K>(&mut self, object: &ObjectMeta)
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned,
    {
        let api = Api::<K>::namespaced(self.client.clone(), object.namespace.as_deref().unwrap_or_default());
        let (name, basis) = (object.name.as_deref().unwrap_or_default(), version_of(object));
        let what = format!("remove the {} {}", K::kind(&()), title(object));
        let _ = if object.deletion_timestamp.is_none() {
            let same = DeleteParams::default()
                .preconditions(Preconditions { uid: object.uid.clone(), resource_version: None });
            self.write(&what, &basis, api.delete(name, &same)).await
        } else if has_finalizer(object) {
            let patch = Patch::Merge(finalizer_patch(object, false));
            self.write(&what, &basis, api.patch(name, &PatchParams::default(), &patch)).await
        } else {
            Ok(())
        };
    }

    pub async fn create<K>(
        &mut self,
        api: &Api<K>,
        basis: &str,
        object: serde_json::Value,
    ) -> Result<(), String>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + serde::Serialize,
    {
        let object: K = serde_json::from_value(object).map_err(|error| error.to_string())?;
        let what = format!("create the {} {}", K::kind(&()), object.name_any());
        self.write(&what, basis, api.create(&PostParams::default(), &object)).await
    }

    pub async fn store<T: Shared + PartialEq>(
        &mut self,
        state: &T,
        stored: Option<&ConfigMap>,
    ) -> Result<(), String> {
        let (api, mut map) = (self.config_maps(), state.to_config_map());
        let Some(stored) = stored else { return self.create(&api, "", json!(map)).await };
        if T::from_config_map(stored).as_ref() == Some(state) {
            return Ok(());
        }
        // Helm's labels and annotations stay.
        let others = stored.labels().clone().into_iter().filter(|(key, _)| key != DOMAIN_KEY);
        let labels = others.chain(map.labels().clone()).collect();
        map.metadata = ObjectMeta { labels: Some(labels), ..stored.metadata.clone() };
        let (name, basis) = (map.name_any(), version_of(&stored.metadata));
        self.write(
            &format!("update the ConfigMap {name}"),
            &basis,
            api.replace(&name, &PostParams::default(), &map),
        )
        .await
    }

    pub fn config_maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// Forgets the old writes. Returns whether any is left, which a later pass may have to repeat.
    pub fn has_recent_writes(&mut self) -> bool {
        self.attempts.retain(|_, attempt| attempt.at.elapsed() < 2 * MEMORY);
        !self.attempts.is_empty()
    }
}
