//! Decides whether a GPU that answers has recovered from a fault.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use model::devices::gpu_name;
use model::faults::{Cause, Fault, Faults, RECOVERY_ACTION_CHANGED, REMAP_FAILED};
use model::overrides::NodeOverrides;
use node::NodeSnapshot;
use nvidia::{Gpu, RecoveryAction, Remap};
use tokio::sync::watch;

use crate::repair::Resets;
use crate::settings::HealthSettings;

/// The GPUs that answered this round's probe, by UUID, each with its recovery action if the driver reports one.
pub type Answers = BTreeMap<String, Option<RecoveryAction>>;

pub struct Recovery {
    /// The XIDs that make devices unschedulable.
    xids: BTreeSet<u64>,
    follows_recovery_action: bool,
    resets: watch::Receiver<Resets>,
    /// When each GPU last reported a fatal XID, even one that it had already.
    xid_at: HashMap<String, Instant>,
    /// When each GPU's latest fault was raised. Only a scan after that time can show that the fault is over.
    raised_at: HashMap<String, Instant>,
}

impl Recovery {
    pub fn new(settings: &HealthSettings, resets: watch::Receiver<Resets>) -> Self {
        Self {
            xids: settings.xids.clone(),
            follows_recovery_action: settings.follows_recovery_action,
            resets,
            xid_at: HashMap::new(),
            raised_at: HashMap::new(),
        }
    }

    pub fn note_xid(&mut self, gpu: &Gpu) {
        self.xid_at.insert(gpu.uuid.clone(), Instant::now());
    }

    pub fn note_fault(&mut self, gpu: &Gpu) {
        self.raised_at.insert(gpu.uuid.clone(), Instant::now());
    }

    /// Notes in each XID fault what the driver asks for now. A pending row remap asks for a reset too.
    pub fn note_requests(&self, faults: &mut Faults, node: &NodeSnapshot, answers: &Answers) {
        for fault in faults.iter_mut() {
            let Cause::Xid { driver_load, .. } = &mut fault.cause else { continue };
            let gpu = &fault.location.gpu;
            let action = answers
                .get(gpu)
                .copied()
                .flatten()
                .filter(|action| action.is_a_fault() && self.follows_recovery_action);
            let is_pending = node.inventory.gpu(gpu).is_some_and(|gpu| gpu.remap == Some(Remap::Pending));
            if let Some(asked) =
                action.or(is_pending.then(|| fault.asked_for.unwrap_or(RecoveryAction::RESET)))
            {
                // The fault has outlasted any reload of the driver so far.
                driver_load.clone_from(&node.driver_load);
                fault.asked_for = Some(asked);
            }
        }
    }

    /// Removes and returns the faults that are over. Also returns what keeps other GPUs from counting as recovered.
    pub fn clear(
        &self,
        faults: &mut Faults,
        node: &NodeSnapshot,
        answers: &Answers,
        overrides: &NodeOverrides,
    ) -> (Vec<Fault>, Vec<String>) {
        let (mut obstacles, resets) = (Vec::new(), self.resets.borrow().clone());
        let is_over = |fault: &mut Fault| {
            let Some(gpu) = node.inventory.gpu(&fault.location.gpu) else { return false };
            let (name, xid_at) = (gpu_name(gpu), self.xid_at.get(&gpu.uuid));
            // An XID after a reset shows that the reset has not helped.
            let reset = resets.get(&gpu.uuid).filter(|reset| xid_at < reset.succeeded.as_ref());
            let restored = reset.and_then(|reset| reset.restored.as_ref());
            let mut is_repaired = restored.is_some();
            if let Cause::Xid { driver_load, earlier_repairs, .. } = &mut fault.cause {
                let repairs = overrides.repairs_of(gpu);
                earlier_repairs.retain(|entry| repairs.contains(entry));
                is_repaired |= *driver_load != node.driver_load
                    || repairs.iter().any(|entry| !earlier_repairs.contains(entry));
            }
            let latest = [self.raised_at.get(&gpu.uuid), xid_at, restored].into_iter().max().flatten();
            let Some(action) = answers.get(&gpu.uuid).filter(|_| latest < Some(&node.scanned_at)) else {
                return false;
            };
            let action = action.filter(|_| self.follows_recovery_action);
            match verdict(
                fault,
                Evidence { action, remap: gpu.remap, is_listed: is_listed(&self.xids, fault), is_repaired },
            ) {
                Verdict::Recovered => return true,
                Verdict::Faulty => {}
                Verdict::Blocked(obstacle) => {
                    obstacles.push(format!("{name} answers, but stays unschedulable: {obstacle}"))
                }
            }
            false
        };
        (faults.clear(is_over), obstacles)
    }
}

/// What a scan and a probe, both later than the fault, have shown about its GPU.
struct Evidence {
    /// `None` if the driver reports no recovery action, or the operator ignores it.
    action: Option<RecoveryAction>,
    remap: Option<Remap>,
    /// Whether the fault is an XID that counts by itself, whatever the driver asks for.
    is_listed: bool,
    /// Whether a driver reload, a reset by the plugin or a new `repaired` entry has followed the fault.
    is_repaired: bool,
}

enum Verdict {
    Recovered,
    Faulty,
    /// The GPU would count as recovered, except for this.
    Blocked(String),
}

fn verdict(fault: &Fault, Evidence { action, remap, is_listed, is_repaired }: Evidence) -> Verdict {
    let xid = fault.cause.xid();
    // The driver logs no reset. It only stops asking for one, and finishes a pending row remap.
    let shows_reset = fault.asked_for.is_some_and(|asked| asked.is_a_reset() || asked.is_a_reboot())
        && action.map_or(remap == Some(Remap::Clear), |action| {
            action == RecoveryAction::NONE && remap != Some(Remap::Pending)
        });
    // A faulty GPU still answers. Only the later release knows when a fault of its own is over.
    if is_listed && !is_repaired && !shows_reset || matches!(fault.cause, Cause::Unknown(_)) {
        return Verdict::Faulty;
    }
    let action = action.filter(|action| action.is_a_fault() || *action == RecoveryAction::UNKNOWN);
    Verdict::Blocked(match (action, remap) {
        // The fault's own Event has already named the recovery action.
        (Some(_), _) if xid.is_some() && !is_listed => return Verdict::Faulty,
        (Some(action), _) => action.to_string(),
        _ if xid.is_some_and(|code| !is_listed && !comes_from_action(code)) => return Verdict::Recovered,
        (_, Some(Remap::Unknown)) if xid == Some(REMAP_FAILED) => {
            "its row remaps can't be checked while it has partitions; remove them".into()
        }
        (_, Some(Remap::Clear | Remap::Unknown)) => return Verdict::Recovered,
        (_, Some(Remap::Pending)) => "a row remap is pending; reset the GPU, or reboot".into(),
        (_, Some(Remap::Failed)) => "a row remap has failed; replace the GPU".into(),
        (_, None) => "it does not tell the state of its row remaps".into(),
    })
}

pub fn is_listed(xids: &BTreeSet<u64>, fault: &Fault) -> bool {
    fault.cause.xid().is_some_and(|code| code != RECOVERY_ACTION_CHANGED && xids.contains(&code))
}

/// A context switch timeout, and NVLink 5's errors, are often harmless.
pub fn may_be_fatal(xid: u64) -> bool {
    matches!(xid, 109 | 144..=150)
}

fn comes_from_action(xid: u64) -> bool {
    xid == RECOVERY_ACTION_CHANGED || may_be_fatal(xid)
}
