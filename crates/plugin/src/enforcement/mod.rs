//! Only a claim grants a device: keeps the rules on the kubelet's cgroup in step with the node.
//!
//! A new container gets its grants from a hook, with no help from here. This installs the rules,
//! exempts pods, grants what the containers without that hook have claimed, and reports.

mod adoption;
mod cgroups;
mod error;
mod guards;
mod keeper;
mod pods;
mod report;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;

use device_cgroup::{Mode, Rules};
use node::Host;
use node::specs::GrantHook;
use prepare::Context;
use process::Fatal;
use tokio::task::spawn_blocking;

use self::adoption::ClaimUids;
use self::cgroups::Place;
use self::error::Error;
use self::keeper::Keeper;
use self::report::Report;
use crate::metrics::Metrics;
use crate::settings::Settings;

/// Not the other hook's file, which an overlapping pod of an older release would replace.
pub const HOOK_FILE: &str = "gpu-dra-grant-hook";

pub struct Enforcement {
    /// `None` for off.
    mode: Option<Mode>,
    exempt_namespaces: Vec<String>,
    place: Result<Place, Error>,
    hook_program: PathBuf,
    client: kube::Client,
    metrics: Arc<Metrics>,
}

impl Enforcement {
    /// Exempts this pod from any rules that are there, so it must come before the first use of NVML.
    pub fn new(settings: &Settings, client: &kube::Client, metrics: Arc<Metrics>) -> Self {
        let place = Place::find(&settings.host.through_host_root("/".as_ref()));
        if let Ok(Place { root, own_pod, .. }) = &place
            && let Ok(Some(rules)) = Rules::find(root)
            && let Err(error) = rules.set_exempt(own_pod, true)
        {
            tracing::warn!("this pod may be denied the GPUs: {error}");
        }
        Self {
            mode: settings.enforcement,
            exempt_namespaces: settings.exempt_namespaces.clone(),
            place,
            hook_program: settings.volume_root.join(HOOK_FILE),
            client: client.clone(),
            metrics,
        }
    }

    pub fn hook(&self) -> GrantHook {
        let root = self.place.as_ref().ok().map(|place| place.root.clone());
        GrantHook { program: self.hook_program.clone(), root }
    }

    /// For the owner. Each change to the rules keeps `ownership` until it is done, even if this is dropped.
    pub async fn run(
        self,
        context: Arc<Context>,
        ownership: Arc<dyn Send + Sync>,
    ) -> Result<Infallible, Fatal> {
        let events = context.events.clone();
        let inactive =
            |cause| events.warn("EnforcementInactive", &format!("enforcement is inactive: {cause}"));
        match (self.mode, self.place) {
            (None, Err(_)) => {}
            (None, Ok(place)) => spawn_blocking(move || switch_off(&place, &context, ownership)).await?,
            (Some(_), Err(cause)) => inactive(cause),
            (Some(mode), Ok(place)) => {
                let report = Report::new(self.metrics, events.clone());
                let keeper =
                    Keeper::new(mode, self.exempt_namespaces, place, context.clone(), report, ownership);
                inactive(keep(keeper, &self.client, &context.node_name).await?);
            }
        }
        std::future::pending().await
    }
}

/// Returns only with the reason why this node can have no rules.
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

/// For an uninstall.
pub fn remove_rules(node: &Host) -> Result<(), Fatal> {
    let removed =
        Place::find(&node.through_host_root("/".as_ref())).and_then(|place| Ok(Rules::remove(&place.root)?));
    match removed {
        Err(error) if !error.is_final() => Err(format!("cannot remove enforcement's rules: {error}").into()),
        Err(Error::NotInAPod) => {
            tracing::warn!("enforcement's rules, if any, stay until a reboot: only a pod can find them");
            Ok(())
        }
        _ => Ok(()),
    }
}

fn switch_off(place: &Place, context: &Context, _ownership: Arc<dyn Send + Sync>) {
    match Rules::remove(&place.root) {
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
