//! Replaces this node's MPS pod after an upgrade, at a moment when no claim uses it.
//!
//! The MPS daemons end with their pod, so the DaemonSet never replaces a pod by itself. But Helm waits until every pod
//! counts as updated, so a pod that has to stay is labelled with the DaemonSet's current generation meanwhile.

use std::convert::Infallible;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use kubelet_plugin::describe;
use model::LogOnce;
use prepare::Context;
use process::Fatal;
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use crate::settings::MpsDaemonSet;

/// The DaemonSet controller treats a pod as updated if this label equals the DaemonSet's `TEMPLATE_GENERATION`.
const POD_GENERATION: &str = "pod-template-generation";
const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";
/// The chart's annotation, a checksum of the rest of the pod.
const CHECKSUM: &str = "checksum/mps-pod";

/// The chart restarts the plugin whenever the MPS pod changes, so only the first checks need to be quick.
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
const IDLE_POLL: Duration = Duration::from_secs(2);
/// A prepare with MPS waits this long at most for the old pod to stop.
const STOP_LIMIT: Duration = Duration::from_secs(20);
const CHECK_LIMIT: Duration = Duration::from_secs(60);

pub struct MpsPod<'a> {
    pub client: &'a Client,
    pub daemon_set: &'a MpsDaemonSet,
    pub context: &'a Context,
}

impl MpsPod<'_> {
    pub async fn keep_current(self) -> Result<Infallible, Fatal> {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(LONGEST_PAUSE)
            .without_max_times();
        let (mut pauses, mut reported) = (backoff.build(), LogOnce::default());
        loop {
            let checked = timeout(CHECK_LIMIT, self.check()).await.unwrap_or(Err("no answer in time".into()));
            let failure =
                checked.as_ref().err().map(|cause| format!("cannot keep the MPS pod up to date: {cause}"));
            reported
                .new_messages(failure.into_iter().collect())
                .for_each(|failure| self.context.events.warn("MpsPodOutdated", failure));
            let (due, is_waiting) = (
                Instant::now() + pauses.next().unwrap_or(LONGEST_PAUSE),
                checked.is_ok_and(|is_waiting| is_waiting),
            );
            while Instant::now() < due {
                sleep(if is_waiting { IDLE_POLL } else { due - Instant::now() }).await;
                if is_waiting && self.context.daemons.ids().is_ok_and(|ids| ids.is_empty()) {
                    pauses = backoff.build();
                    break;
                }
            }
        }
    }

    /// Deletes an outdated MPS pod if it is idle. Returns whether an outdated pod has to stay for its clients.
    async fn check(&self) -> Result<bool, Fatal> {
        let MpsDaemonSet { namespace, name, checksum } = self.daemon_set;
        let (sets, pods) = (Api::<DaemonSet>::namespaced(self.client.clone(), namespace), self.pods());
        let set = sets.get(name).await.map_err(|error| describe(&error))?;
        let on_this_node = ListParams::default().fields(&format!("spec.nodeName={}", self.context.node_name));
        let listed = pods.list(&on_this_node).await.map_err(|error| describe(&error))?;
        let wanted = set
            .spec
            .as_ref()
            .and_then(|spec| spec.template.metadata.as_ref()?.annotations.as_ref()?.get(CHECKSUM));
        // The DaemonSet is from another chart revision, whose pod may not even start, as with a mistyped image. Leave
        // the replacement to that revision's plugin.
        if wanted != Some(checksum) {
            return Ok(false);
        }
        let is_outdated = |pod: &&Pod| {
            pod.owner_references().iter().any(|owner| Some(&owner.uid) == set.metadata.uid.as_ref())
                && pod.metadata.deletion_timestamp.is_none()
                && pod.annotations().get(CHECKSUM) != wanted
        };
        let Some(pod) = listed.items.iter().find(is_outdated) else { return Ok(false) };

        let daemons = self.context.daemons.clone();
        if let Some(_no_new_daemon) = spawn_blocking(move || daemons.lock_if_idle()).await?? {
            return timeout(STOP_LIMIT, self.delete(pod)).await.unwrap_or(Ok(())).map(|()| false);
        }
        let generation = set.annotations().get(TEMPLATE_GENERATION);
        if generation.is_some() && pod.labels().get(POD_GENERATION) != generation {
            let patch = Patch::Merge(json!({"metadata": {"labels": {POD_GENERATION: generation}}}));
            pods.patch(&pod.name_any(), &PatchParams::default(), &patch)
                .await
                .map_err(|error| describe(&error))?;
            let message =
                format!("the MPS pod {} is outdated, and is replaced once no claim uses it", pod.name_any());
            self.context.events.note("MpsPodOutdated", &message);
        }
        Ok(true)
    }

    async fn delete(&self, pod: &Pod) -> Result<(), Fatal> {
        let same =
            DeleteParams::default().preconditions(Preconditions { uid: pod.uid(), resource_version: None });
        self.pods().delete(&pod.name_any(), &same).await.map_err(|error| describe(&error))?;
        self.context.events.note(
            "MpsPodReplaced",
            &format!("the MPS pod {} has no client, and is replaced", pod.name_any()),
        );
        // Wait for the old pod to stop. Otherwise it could start a new claim's daemon, which would then end with the
        // pod.
        while self.context.daemons.is_supervised()? {
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    fn pods(&self) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &self.daemon_set.namespace)
    }
}
