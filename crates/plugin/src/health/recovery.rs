//! Decides whether a GPU that answers has recovered from a fault.

use model::faults::{Cause, Fault, RECOVERY_ACTION_CHANGED, REMAP_FAILED};
use nvidia::{RecoveryAction, Remap};

/// What a scan and a probe, both later than the fault, have shown about its GPU.
pub struct Evidence {
    /// `None` if the driver reports no recovery action, or the operator ignores it.
    pub action: Option<RecoveryAction>,
    pub remap: Option<Remap>,
    /// Whether the fault is an XID that counts by itself, whatever the driver asks for.
    pub is_listed: bool,
    /// Whether a driver reload, a reset by the plugin or a new `repaired` entry has followed the fault.
    pub is_repaired: bool,
}

pub enum Verdict {
    Recovered,
    Faulty,
    /// The GPU would count as recovered, except for this.
    Blocked(String),
}

pub fn verdict(fault: &Fault, Evidence { action, remap, is_listed, is_repaired }: Evidence) -> Verdict {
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

/// A context switch timeout, and NVLink 5's errors, are often harmless.
pub fn may_be_fatal(xid: u64) -> bool {
    matches!(xid, 109 | 144..=150)
}

fn comes_from_action(xid: u64) -> bool {
    xid == RECOVERY_ACTION_CHANGED || may_be_fatal(xid)
}
