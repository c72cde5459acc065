//! Reports the GPUs that differ from the declared MIG layout and, with the operator's consent, cuts them anew.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kubelet_plugin::{Claims, Events, OwnNode, Pool};
use nvidia::Gpu;
use tokio::sync::watch;

use super::repartition;
use crate::claims::Ledger;
use crate::cli::{LayoutMode, MigOptions};
use crate::device_plugins::DevicePluginFinder;
use crate::devices::{Use, gpu_name, is_on};
use crate::layout::{self, Layout, Target, Verdict};
use crate::log_once::LogOnce;
use crate::node::{NodeSnapshot, NodeState};
use crate::{DRIVER_NAME, Fatal};

const POLL: Duration = Duration::from_millis(500);
/// Each try reads all of the cluster's claims, so they grow rarer, up to this many waits apart.
const LONGEST_BACK_OFF: u32 = 6;

/// The operator's wishes for this node.
#[derive(Clone)]
pub struct Policy {
    pub on_demand: bool,
    pub options: MigOptions,
}

impl Policy {
    /// A mistake in the annotation does not bring the Helm value back, which might destroy what it was to keep.
    pub fn layout(&self, annotations: &BTreeMap<String, String>) -> Result<Layout, String> {
        match annotations.get(layout::ANNOTATION) {
            Some(text) => text
                .parse()
                .map_err(|cause| format!("the annotation {} is ignored: {cause}", layout::ANNOTATION)),
            None => Ok(self.options.mig_layout.clone()),
        }
    }

    /// A GPU that is to be cut anew is unschedulable from the first slice on, so that nothing lands on it.
    pub fn usage(&self, layout: &Layout, gpu: &Gpu) -> Use {
        match layout.verdict(gpu) {
            Verdict::Differs(..) if self.options.mig_layout_mode == LayoutMode::Apply => Use::Withdrawn,
            Verdict::Undeclared if self.on_demand => Use::OnDemand,
            _ => Use::AsItIs,
        }
    }
}

pub struct Layouts {
    pub policy: Policy,
    pub node_name: String,
    pub own_node: OwnNode,
    pub claims: Claims,
    pub ledger: Ledger,
    pub events: Events,
    pub published: watch::Receiver<Option<Pool>>,
    /// `None` if they are to be ignored.
    pub device_plugins: Option<Arc<DevicePluginFinder>>,
}

/// A GPU that has been withdrawn.
struct Waiting {
    next_try: Instant,
    tries: u32,
    obstacle: Option<String>,
}

/// One round over the withdrawn GPUs. Those that were due at its beginning share one list of the cluster's claims.
struct Pass {
    begun: Instant,
    allocated: Option<Result<Vec<(String, String)>, kubelet_plugin::RequestError>>,
}

impl Layouts {
    pub async fn run(mut self, mut states: watch::Receiver<NodeState>) -> Result<Infallible, Fatal> {
        let (mut waiting, mut reported) = (HashMap::new(), LogOnce::default());
        loop {
            let (state, metadata) =
                (states.borrow_and_update().clone(), self.own_node.metadata.borrow_and_update().clone());
            let mut has_work = false;
            if let (NodeState::Ready(node), Some(metadata)) = (state, metadata) {
                let (mut reports, targets) = self.review(&node, &metadata.annotations);
                waiting.retain(|uuid, _| {
                    targets.iter().any(|(gpu, _)| gpu.uuid == *uuid && self.is_withdrawn(gpu))
                });
                has_work = !targets.is_empty();
                let mut pass = Pass { begun: Instant::now(), allocated: None };
                for (gpu, target) in targets.into_iter().filter(|(gpu, _)| self.is_withdrawn(gpu)) {
                    let first_try = || Waiting {
                        next_try: Instant::now() + self.policy.options.settle(),
                        tries: 0,
                        obstacle: None,
                    };
                    let waiting = waiting.entry(gpu.uuid.clone()).or_insert_with(first_try);
                    self.try_when_due(&node, gpu, target, waiting, &mut pass).await;
                    reports.extend(waiting.obstacle.clone());
                }
                reported.new_among(reports).for_each(|report| self.events.warn("MigLayout", report));
            } else {
                waiting.clear();
            }
            tokio::select! {
                changed = states.changed() => changed?,
                changed = self.own_node.metadata.changed() => changed?,
                () = tokio::time::sleep(POLL), if has_work => {}
            }
        }
    }

    /// What to tell the operator, and the GPUs to change.
    fn review<'a>(
        &self,
        node: &'a NodeSnapshot,
        annotations: &BTreeMap<String, String>,
    ) -> (Vec<String>, Vec<(&'a Gpu, Target)>) {
        let (mut reports, mut targets) = (Vec::new(), Vec::new());
        let layout =
            self.policy.layout(annotations).map_err(|mistake| reports.push(mistake)).unwrap_or_default();
        let gpus = &node.inventory.gpus;
        reports.extend(
            layout
                .strays(gpus)
                .map(|key| format!("the MIG layout names GPU {key}, which this node does not show")),
        );
        for gpu in gpus {
            match layout.verdict(gpu) {
                Verdict::Impossible(report) => reports.push(report),
                Verdict::Differs(report, target) => {
                    reports.push(report);
                    targets.extend(
                        (self.policy.options.mig_layout_mode == LayoutMode::Apply).then_some((gpu, target)),
                    );
                }
                _ if gpu.mig.pending != gpu.mig.enabled => {
                    reports.push(format!(
                        "{} has a MIG mode change pending, which its next reset applies",
                        gpu_name(gpu)
                    ));
                }
                Verdict::Undeclared | Verdict::Matches => {}
            }
        }
        (reports, targets)
    }

    fn is_withdrawn(&self, gpu: &Gpu) -> bool {
        self.published
            .borrow()
            .as_ref()
            .is_some_and(|pool| !pool.all_devices().any(|device| is_on(&device.name, gpu)))
    }

    async fn try_when_due(
        &self,
        node: &Arc<NodeSnapshot>,
        gpu: &Gpu,
        target: Target,
        waiting: &mut Waiting,
        pass: &mut Pass,
    ) {
        if pass.begun < waiting.next_try {
            return;
        }
        let outcome = self.apply(node.clone(), gpu.clone(), target, pass).await;
        waiting.obstacle = outcome
            .err()
            .map(|cause| format!("{} is withdrawn, but not yet repartitioned: {cause}", gpu_name(gpu)));
        waiting.tries += 1;
        waiting.next_try =
            Instant::now() + self.policy.options.settle() * waiting.tries.min(LONGEST_BACK_OFF);
    }

    async fn apply(
        &self,
        node: Arc<NodeSnapshot>,
        gpu: Gpu,
        target: Target,
        pass: &mut Pass,
    ) -> Result<(), Fatal> {
        let allocated = match &pass.allocated {
            Some(listed) => listed,
            None => pass.allocated.insert(self.claims.allocated_in(DRIVER_NAME, &self.node_name).await),
        };
        let allocated = allocated.clone().map_err(|cause| format!("cannot list the claims: {cause}"))?;
        let (ledger, finder) = (self.ledger.clone(), self.device_plugins.clone());
        let apply = move || match finder.and_then(|finder| finder.find().conflict(&gpu)) {
            Some(conflict) => Err(conflict.into()),
            None => repartition::apply(&node, &ledger, &gpu, &target, allocated),
        };
        tokio::task::spawn_blocking(apply).await?
    }
}
