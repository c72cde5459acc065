//! Which GPUs a reset includes, and when a fault calls for one.

use std::num::NonZeroUsize;

use nvidia::{Gpu, Remap};
use serde_json::json;

use super::{address, gpu, inventory};
use crate::faults::Fault;
use crate::repair::{Moment, Need, Repair, reset_peers};

fn linked(minor: u32, neighbours: &[u32]) -> Gpu {
    Gpu { nvlink_neighbours: neighbours.iter().copied().map(address).collect(), ..gpu(minor) }
}

/// The minors of the first GPU's peers.
fn peers(gpus: Vec<Gpu>) -> Option<Vec<u32>> {
    let inventory = inventory(gpus);
    let mut minors =
        Vec::from_iter(reset_peers(&inventory.gpus[0], &inventory).ok()?.iter().map(|peer| peer.minor));
    minors.sort_unstable();
    Some(minors)
}

#[test]
fn before_ampere_a_reset_includes_every_gpu_that_nvlink_reaches() {
    let switched = |minor| Gpu { is_switched: true, ..gpu(minor) };
    let ampere = Gpu { compute_capability: Some((8, 0)), ..linked(0, &[1]) };
    assert_eq!(peers(vec![ampere, linked(1, &[0])]), Some(vec![]));
    assert_eq!(peers(vec![linked(0, &[1]), linked(1, &[0, 2]), linked(2, &[1]), gpu(3)]), Some(vec![1, 2]));
    assert_eq!(peers(vec![linked(0, &[1]), gpu(1)]), Some(vec![1]));
    assert_eq!(peers(vec![gpu(0), linked(1, &[0])]), Some(vec![1]), "the faulty GPU tells no links");
    assert_eq!(peers(vec![gpu(0), switched(1), switched(2), gpu(3)]), Some(vec![1, 2]));
    assert_eq!(
        peers(vec![Gpu { is_switched: true, ..linked(0, &[1]) }, linked(1, &[0]), switched(2)]),
        Some(vec![1, 2])
    );
    assert_eq!(peers(vec![linked(0, &[1]), linked(1, &[0]), switched(2)]), Some(vec![1]));
    assert_eq!(peers(vec![linked(0, &[1])]), None, "a peer that does not answer may be busy");
}

#[test]
fn only_an_xid_that_a_reset_can_mend_calls_for_one() {
    let at = |hours: i64, boot_id: &str| Moment { at: hours * 3600, boot_id: boot_id.into() };
    let need = |repair: &Repair, gpu: &Gpu, code: u64, asked_for: Option<u32>| {
        let cause = json!({"xid": {"code": code, "driverLoad": "", "earlierRepairs": []}});
        let fault = json!({"gpu": "GPU-0", "name": "gpu-0", "since": "2026-01-01T00:00:00Z", "cause": cause, "askedFor": asked_for});
        let fault: Fault = serde_json::from_value(fault).unwrap();
        repair.need(&[&fault], Some(gpu), NonZeroUsize::new(1), &at(25, "boot")).map(|need| match need {
            Need::Reset => "reset",
            Need::Reboot(_) => "reboot",
            Need::Replacement(_) => "replacement",
        })
    };
    let (new, usual, mut vgpu) = (Repair::default(), gpu(0), gpu(0));
    vgpu.mig.is_vgpu = true;
    let asked = [(119, None), (119, Some(1)), (119, Some(3)), (119, Some(2)), (64, None)];
    assert_eq!(
        asked.map(|(code, action)| need(&new, &usual, code, action)),
        [Some("reset"), Some("reset"), None, Some("reboot"), Some("replacement")]
    );
    let worn = Gpu { remap: Some(Remap::Failed), ..gpu(0) };
    assert_eq!([vgpu, worn].map(|gpu| need(&new, &gpu, 119, None)), [Some("reboot"), Some("replacement")]);

    let tried = |hours, reboot_asked| Repair {
        attempts: vec![at(hours, "boot")],
        reboot_asked,
        ..Default::default()
    };
    for (history, expected) in [
        (tried(1, None), "reset"),
        (tried(2, None), "reboot"),
        (tried(2, Some(at(2, "boot"))), "reboot"),
        (tried(2, Some(at(1, "earlier"))), "reboot"),
        (tried(2, Some(at(2, "earlier"))), "replacement"),
        (Repair { unsupported_in: Some("boot".into()), ..Default::default() }, "reboot"),
    ] {
        assert_eq!(need(&history, &usual, 119, None), Some(expected), "{history:?}");
    }
}
