//! Claims whose release is pending, or whose record is damaged.

use store::{Store, Unreadable};

use super::finding::{Finding, RESTART, failed, not_installed, note, or_ok, unchecked};
use crate::local::Local;
use output::text::counted;

pub fn check(local: &Local<'_>) -> Vec<Finding> {
    let Some(store) = &local.used_store else { return not_installed() };
    let mut uids = match store.claims.uids() {
        Ok(uids) => uids,
        Err(error) => return vec![unchecked(error)],
    };
    uids.sort();
    let damaged = local.directory.join("damaged");
    let set_aside = damaged.read_dir().map_or(0, Iterator::count);
    let set_aside = (set_aside > 0)
        .then(|| note(format!("{} has {}", damaged.display(), counted(set_aside, "damaged record"))));
    let findings = uids.iter().filter_map(|uid| of_claim(store, uid)).chain(set_aside);
    or_ok(
        findings,
        format!("{}, with no damage and no pending release", counted(uids.len(), "prepared claim")),
    )
}

fn of_claim(store: &Store, uid: &str) -> Option<Finding> {
    let record = match store.claims.read_as_stored(uid) {
        Ok(record) => record?,
        Err(error @ store::Error::Record(_, Unreadable::Newer { .. })) => {
            return Some(failed(error, "upgrade the plugin again"));
        }
        Err(error @ store::Error::Record(..)) => return Some(failed(error, RESTART)),
        Err(error) => return Some(unchecked(error)),
    };
    let claim = record.title();
    if store.pending_releases.contains(uid) {
        let fix = "the plugin releases it once the GPU answers and no process uses it; its UndoPending Event has the cause";
        Some(failed(
            format!("the release of claim {claim} is pending, so its devices are unschedulable"),
            fix,
        ))
    } else if record.salvaged {
        Some(note(format!("the record of claim {claim} was lost, so it holds its GPUs whole until it ends")))
    } else {
        record.withheld.then(|| {
            note(format!("the Go driver's claim {claim} keeps its GPUs unschedulable until it ends"))
        })
    }
}
