//! Replaces this node's MPS pod or IMEX pod after an upgrade, at a moment when no claim uses it.
//!
//! The daemons end with their pod, so the DaemonSet never replaces a pod by itself. But Helm waits until every pod
//! counts as updated, so a pod that has to stay is labelled with the DaemonSet's current generation meanwhile.

use std::convert::Infallible;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use kubelet_plugin::{Events, describe};
use model::LogOnce;
use process::Fatal;
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use crate::settings::DaemonPods;

/// The DaemonSet controller treats a pod as updated if this label equals the DaemonSet's `TEMPLATE_GENERATION`.
const POD_GENERATION: &str = "pod-template-generation";
const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";

/// The chart restarts the plugin whenever the pod changes, so only the first checks need to be quick.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
const IDLE_POLL: Duration = Duration::from_secs(2);
/// A prepare that needs the daemons waits this long at most for the old pod to stop.
const STOP_LIMIT: Duration = Duration::from_secs(20);
const CHECK_LIMIT: Duration = Duration::from_secs(60);

/// The daemons that a pod runs.
pub trait Daemons: Clone + Send + 'static {
    /// The pod's name in messages, and the start of its Events' reasons.
    const NAMES: (&str, &str);
    /// The chart's annotation with a checksum of the rest of the pod.
    const CHECKSUM: &str;
    type Lock: Send;

    /// A quick guess, without a lock.
    fn is_idle(&self) -> bool;
    /// Takes a lock that keeps new claims away. `None` if a claim uses the daemons.
    fn lock_if_idle(&self) -> Result<Option<Self::Lock>, Fatal>;
    /// Keeps claims away from the pod with this UID even after the lock is gone. An empty UID undoes that.
    fn retire(&self, _pod: &str) -> Result<(), Fatal> {
        Ok(())
    }
    fn is_supervised(&self) -> Result<bool, Fatal>;
}

impl Daemons for mps::Directory {
    const NAMES: (&str, &str) = ("MPS pod", "MpsPod");
    const CHECKSUM: &str = "checksum/mps-pod";
    type Lock = std::fs::File;

    fn is_idle(&self) -> bool {
        self.ids().is_ok_and(|ids| ids.is_empty())
    }

    fn lock_if_idle(&self) -> Result<Option<Self::Lock>, Fatal> {
        Ok(self.lock_if_idle()?)
    }

    fn is_supervised(&self) -> Result<bool, Fatal> {
        Ok(self.is_supervised()?)
    }
}

pub struct Replacement<'a, D> {
    pub client: &'a Client,
    pub daemon_set: &'a DaemonPods,
    pub node_name: &'a str,
    pub events: &'a Events,
    pub daemons: D,
}

impl<D: Daemons> Replacement<'_, D> {
    pub async fn keep_current(self) -> Result<Infallible, Fatal> {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(LONGEST_PAUSE)
            .without_max_times();
        let (mut pauses, mut reported) = (backoff.build(), LogOnce::default());
        loop {
            let checked = timeout(CHECK_LIMIT, self.check()).await.unwrap_or(Err("no answer in time".into()));
            let failure = checked
                .as_ref()
                .err()
                .map(|cause| format!("cannot keep the {} up to date: {cause}", D::NAMES.0));
            reported
                .new_messages(failure.into_iter().collect())
                .for_each(|failure| self.events.warn(&format!("{}Outdated", D::NAMES.1), failure));
            let (due, is_waiting) = (
                Instant::now() + pauses.next().unwrap_or(LONGEST_PAUSE),
                checked.is_ok_and(|is_waiting| is_waiting),
            );
            while Instant::now() < due {
                sleep(if is_waiting { IDLE_POLL } else { due - Instant::now() }).await;
                if is_waiting && self.daemons.is_idle() {
                    pauses = backoff.build();
                    break;
                }
            }
        }
    }

    /// Deletes an outdated pod if it is idle. Returns whether an outdated pod has to stay for its clients.
    async fn check(&self) -> Result<bool, Fatal> {
        let DaemonPods { namespace, name, checksum } = self.daemon_set;
        let (sets, pods) = (Api::<DaemonSet>::namespaced(self.client.clone(), namespace), self.pods());
        let set = sets.get(name).await.map_err(|error| describe(&error))?;
        let on_this_node = ListParams::default().fields(&format!("spec.nodeName={}", self.node_name));
        let listed = pods.list(&on_this_node).await.map_err(|error| describe(&error))?;
        let is_own = |pod: &Pod| {
            pod.owner_references().iter().any(|owner| Some(&owner.uid) == set.metadata.uid.as_ref())
        };
        let deleted = listed.iter().find(|pod| is_own(pod) && pod.metadata.deletion_timestamp.is_some());
        self.daemons.retire(&deleted.and_then(ResourceExt::uid).unwrap_or_default())?;
        let wanted = set
            .spec
            .as_ref()
            .and_then(|spec| spec.template.metadata.as_ref()?.annotations.as_ref()?.get(D::CHECKSUM));
        // The DaemonSet is from another chart revision, whose pod may not even start, as with a mistyped image. Leave
        // the replacement to that revision's plugin.
        if wanted != Some(checksum) {
            return Ok(false);
        }
        let is_outdated = |pod: &&Pod| {
            is_own(pod)
                && pod.metadata.deletion_timestamp.is_none()
                && pod.annotations().get(D::CHECKSUM) != wanted
        };
        let Some(pod) = listed.items.iter().find(is_outdated) else { return Ok(false) };

        let daemons = self.daemons.clone();
        if let Some(_no_new_daemon) = spawn_blocking(move || daemons.lock_if_idle()).await?? {
            return timeout(STOP_LIMIT, self.delete(pod)).await.unwrap_or(Ok(())).map(|()| false);
        }
        let generation = set.annotations().get(TEMPLATE_GENERATION);
        if generation.is_some() && pod.labels().get(POD_GENERATION) != generation {
            let patch = Patch::Merge(json!({"metadata": {"labels": {POD_GENERATION: generation}}}));
            pods.patch(&pod.name_any(), &PatchParams::default(), &patch)
                .await
                .map_err(|error| describe(&error))?;
            let message = format!(
                "the {} {} is outdated, and is replaced once no claim uses it",
                D::NAMES.0,
                pod.name_any()
            );
            self.events.note(&format!("{}Outdated", D::NAMES.1), &message);
        }
        Ok(true)
    }

    async fn delete(&self, pod: &Pod) -> Result<(), Fatal> {
        let same =
            DeleteParams::default().preconditions(Preconditions { uid: pod.uid(), resource_version: None });
        self.daemons.retire(&pod.uid().unwrap_or_default())?;
        let deleted = self.pods().delete(&pod.name_any(), &same).await;
        // After any other failure, the deletion may have gone through.
        if matches!(&deleted, Err(kube::Error::Api(refusal)) if refusal.code == 403) {
            self.daemons.retire("")?;
        }
        deleted.map_err(|error| describe(&error))?;
        self.events.note(
            &format!("{}Replaced", D::NAMES.1),
            &format!("the {} {} has no client, and is replaced", D::NAMES.0, pod.name_any()),
        );
        // Wait for the old pod to stop. Otherwise it could start a new claim's daemon, which would then end with the
        // pod.
        while self.daemons.is_supervised()? {
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.daemon_set.namespace)
    }
}
