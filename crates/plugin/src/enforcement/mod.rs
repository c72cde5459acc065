//! Denies pods the devices that they have not claimed, with device rules on the kubelet's cgroup.
//!
//! A new container gets its grants from a CDI hook, without this module. This module installs the rules, exempts pods,
//! grants claimed devices to containers that started without the hook, and reports violations.

mod adoption;
mod cgroups;
mod error;
mod guards;
mod keeper;
mod pods;
mod report;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use device_cgroup::{Mode, Rules};
use node::Host;
use node::specs::GrantHook;
use prepare::Context;
use process::Fatal;
use tokio::task::spawn_blocking;

use self::adoption::ClaimUids;
use self::cgroups::OwnCgroups;
use self::error::Error;
use self::keeper::Keeper;
use self::report::Report;
use crate::metrics::Metrics;
use crate::settings::Settings;

/// The grant hook has its own file, because an older release's pod would overwrite the shared one during a rollout.
pub const HOOK_FILE: &str = "gpu-dra-grant-hook";

pub struct Enforcement {
    /// `None` if enforcement is off.
    mode: Option<Mode>,
    exempt_namespaces: Vec<String>,
    own_cgroups: Result<OwnCgroups, Error>,
    hook_program: PathBuf,
    client: kube::Client,
    metrics: Arc<Metrics>,
}

impl Enforcement {
    /// Also exempts this pod from any existing rules, so it must be called before the first use of NVML.
    pub fn new(settings: &Settings, client: &kube::Client, metrics: Arc<Metrics>) -> Self {
        let own_cgroups = OwnCgroups::find(&settings.host.through_host_root("/".as_ref()));
        if let Ok(OwnCgroups { root, own_pod, .. }) = &own_cgroups
            && let Ok(Some(rules)) = Rules::find(root)
            && let Err(error) = rules.set_exempt(own_pod, true)
        {
            tracing::warn!("this pod may be denied the GPUs: {error}");
        }
        Self {
            mode: settings.enforcement,
            exempt_namespaces: settings.exempt_namespaces.clone(),
            own_cgroups,
            hook_program: settings.volume_root.join(HOOK_FILE),
            client: client.clone(),
            metrics,
        }
    }

    /// The grant hook for a process that installs no rules itself.
    pub fn hook_on(host: &Host, volume_root: &Path) -> GrantHook {
        let own_cgroups = OwnCgroups::find(&host.through_host_root("/".as_ref()));
        GrantHook { program: volume_root.join(HOOK_FILE), root: own_cgroups.ok().map(|own| own.root) }
    }

    pub fn hook(&self) -> GrantHook {
        let root = self.own_cgroups.as_ref().ok().map(|own_cgroups| own_cgroups.root.clone());
        GrantHook { program: self.hook_program.clone(), root }
    }

    /// Only the owner runs this. A change to the rules holds `ownership` until it is done, even if the future is
    /// dropped.
    pub async fn run(
        self,
        context: Arc<Context>,
        ownership: Arc<dyn Send + Sync>,
    ) -> Result<Infallible, Fatal> {
        let events = context.events.clone();
        let inactive =
            |cause| events.warn("EnforcementInactive", &format!("enforcement is inactive: {cause}"));
        match (self.mode, self.own_cgroups) {
            (None, Err(_)) => {}
            (None, Ok(own_cgroups)) => {
                spawn_blocking(move || switch_off(&own_cgroups, &context, ownership)).await?
            }
            (Some(_), Err(cause)) => inactive(cause),
            (Some(mode), Ok(own_cgroups)) => {
                let report = Report::new(self.metrics, events.clone());
                let keeper = Keeper::new(
                    mode,
                    self.exempt_namespaces,
                    own_cgroups,
                    context.clone(),
                    report,
                    ownership,
                );
                inactive(keep(keeper, &self.client, &context.node_name).await?);
            }
        }
        std::future::pending().await
    }
}

/// Reconciles in a loop. Returns only if this node can't have device rules, with the reason.
async fn keep(mut keeper: Keeper, client: &kube::Client, node_name: &str) -> Result<Error, Fatal> {
    let (mut watched, mut claims) = (pods::watch(client, node_name), ClaimUids::default());
    loop {
        let pods = watched.borrow_and_update().clone();
        if let Some(pods) = &pods {
            claims.update(client, pods).await;
        }
        let round = move || (keeper.round(pods.as_ref(), &claims), keeper, claims);
        let outcome;
        (outcome, keeper, claims) = spawn_blocking(round).await?;
        match outcome {
            Ok(pause) => drop(tokio::time::timeout(pause, watched.changed()).await),
            Err(cause) => return Ok(cause),
        }
    }
}

/// Removes the device rules during an uninstall.
pub fn remove_rules(node: &Host) -> Result<(), Fatal> {
    let removed = OwnCgroups::find(&node.through_host_root("/".as_ref()))
        .and_then(|own_cgroups| Ok(Rules::remove(&own_cgroups.root)?));
    match removed {
        Err(error) if !error.is_final() => Err(format!("cannot remove enforcement's rules: {error}").into()),
        Err(Error::NotInAPod) => {
            tracing::warn!("enforcement's rules, if any, stay until a reboot: only a pod can find them");
            Ok(())
        }
        _ => Ok(()),
    }
}

fn switch_off(own_cgroups: &OwnCgroups, context: &Context, _ownership: Arc<dyn Send + Sync>) {
    match Rules::remove(&own_cgroups.root) {
        Ok(false) | Err(device_cgroup::Error::Unavailable(_)) => {}
        Ok(true) => {
            if let Err(error) = prepare::refresh_hooks(context) {
                tracing::warn!("a CDI spec keeps a needless hook for now: {error}");
            }
            context.events.note("EnforcementOff", "enforcement is off, and its rules are removed");
        }
        Err(error) => context.events.warn(
            "EnforcementFailing",
            &format!("enforcement's rules may still be in force: {error}; restart this pod to try again"),
        ),
    }
}
