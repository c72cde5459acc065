//! Which devices exclude each other, and what a record says must be undone.

use nvidia::TimeSlice;
use serde_json::{Value, json};

use crate::record::{HeldDevice, Record, Stage};

/// A device of `GPU-0`, with the fields of all `parts`.
fn device(parts: &[&Value]) -> HeldDevice {
    let mut fields = json!({"request": "r", "name": "gpu-0", "uuid": "GPU-0"});
    fields.as_object_mut().unwrap().extend(parts.iter().flat_map(|part| part.as_object().cloned().unwrap()));
    serde_json::from_value(fields).unwrap()
}

fn partition(start: u32, size: u32, compute: Option<u32>) -> Value {
    let partition = json!({"placement": {"start": start, "size": size}, "sharedCompute": compute});
    json!({"name": format!("gpu-0-mig-{start}-{size}-{compute:?}"), "partition": partition})
}

fn on_demand(stage: Value) -> Value {
    json!({"partition": {"placement": {"start": 0, "size": 1}, "onDemand": {"profileId": 19, "stage": stage}}})
}

fn made() -> Value {
    on_demand(json!({"made": {"instanceId": 1, "uuid": "MIG-1", "nodes": [{"path": "/dev/a"}]}}))
}

fn vfio(nodes: Value) -> Value {
    json!({"vfio": {"address": "0000:1a:00.0", "prefersIommufd": false, "hasApiDevice": false, "nodes": nodes}})
}

fn mps(daemon: &str) -> Value {
    json!({"mps": {"daemon": daemon, "pipe": "/p", "shm": "/s", "multiUser": false, "isShare": true}})
}

fn record(parts: &[&Value]) -> Record {
    Record::new("u", "boot", vec![device(parts)])
}

#[test]
fn devices_exclude_each_other_if_they_overlap_and_are_not_agreeing_shares() {
    let (share, other_gpu) = (json!({"shareId": "s"}), json!({"uuid": "GPU-1"}));
    let [short, long] = [TimeSlice::Short, TimeSlice::Long].map(|slice| json!({"timeSlice": slice}));
    let [low, middle, high] = [(0, 2), (1, 2), (2, 2)].map(|(start, size)| partition(start, size, None));
    let [first, second] = [0, 1].map(|compute| partition(0, 2, Some(compute)));
    let (shifted, daemon, other_daemon) = (partition(1, 2, Some(1)), mps("a"), mps("b"));
    let cases: [(&[&Value], &[&Value], bool); 17] = [
        (&[], &[], true),
        (&[], &[&other_gpu], false),
        (&[], &[&low], true),
        (&[], &[&share], true),
        (&[&low], &[&middle], true),
        (&[&low], &[&high], false),
        (&[&low], &[&first], true),
        (&[&first], &[&first], true),
        (&[&first], &[&second], false),
        (&[&first], &[&shifted], true),
        (&[&share], &[&share, &short], false),
        (&[&share, &low], &[&share, &middle], true),
        (&[&share, &short], &[&share, &short], false),
        (&[&share, &short], &[&share, &long], true),
        (&[&share, &daemon], &[&share, &daemon], false),
        (&[&share, &daemon], &[&share, &other_daemon], true),
        (&[&share, &daemon], &[&share], true),
    ];
    let all = Vec::from_iter(cases.iter().flat_map(|(a, b, _)| [device(a), device(b)]));
    for (a, b, excludes) in cases {
        assert_eq!(
            [device(a).excludes(&device(b)), device(b).excludes(&device(a))],
            [excludes; 2],
            "{a:?} {b:?}"
        );
    }
    for (old, new) in all.iter().flat_map(|old| all.iter().map(move |new| (old, new))) {
        let is_covered = all.iter().all(|other| !other.excludes(new) || other.excludes(old));
        assert!(!old.stands_in_for(new) || is_covered && !old.excludes(new), "{old:?} {new:?}");
    }
    assert!(device(&[&share, &short]).stands_in_for(&device(&[&share])));
}

#[test]
fn a_record_is_synced_and_set_up_again_whenever_it_has_changed_a_gpu() {
    let channel = json!({"channel": {"pool": "p", "number": 1, "nodes": []}});
    for (part, must_be_synced, needs_set_up, is_complete) in [
        (json!({}), false, false, true),
        (partition(0, 1, None), false, false, true),
        (on_demand(json!("absent")), false, true, false),
        (on_demand(json!("creating")), true, true, false),
        (made(), true, true, true),
        (json!({"power": {}}), true, true, true),
        (json!({"timeSlice": TimeSlice::Long}), false, true, true),
        (mps("a"), false, true, true),
        (channel, false, true, true),
        (vfio(json!([])), false, false, false),
        (vfio(json!([{"path": "/dev/vfio/1"}])), false, false, true),
    ] {
        let own = record(&[&part]);
        let found = (own.must_be_synced(), own.needs_set_up(), own.is_complete());
        assert_eq!(found, (must_be_synced, needs_set_up, is_complete), "{part}");
        assert_eq!(own.owned_gpus(), ["GPU-0"].into());
        assert_eq!(own.devices[0].kind.is_for_cuda(), part.get("vfio").or(part.get("channel")).is_none());
        assert_eq!(own.is_only_vfio(), part.get("vfio").is_some());
        assert_eq!(
            own.channels().count() + own.daemons().len(),
            usize::from(part.get("channel").or(part.get("mps")).is_some())
        );
        assert_eq!(serde_json::from_value::<Record>(json!(own)).unwrap(), own);
    }
}

#[test]
fn a_claim_owns_no_partition_with_admin_access_or_after_a_reboot() {
    let admin = device(&[&made(), &json!({"adminAccess": true, "uuid": "GPU-1"})]);
    let mut own = Record::new("u", "boot", vec![admin, device(&[]), device(&[&made()])]);
    own.enter_boot("boot");
    assert_eq!((own.on_demand(), own.owned_gpus()), (vec![2], ["GPU-0"].into()));
    assert_eq!((own.devices[2].own_uuid(), own.devices[2].made_nodes().len()), (Some("MIG-1"), 1));
    assert_eq!(Vec::from_iter(own.devices.iter().map(HeldDevice::owns_nvlinks)), [false, true, false]);
    own.enter_boot("later");
    assert_eq!((own.has_something_to_undo(), own.devices[2].own_uuid()), (false, None));
}

#[test]
fn a_salvaged_or_withheld_record_gives_no_container_its_devices() {
    let (salvaged, mut withheld) = (Record::salvaged("u", vec![device(&[])]), record(&[]));
    withheld.withheld = true;
    assert_eq!((salvaged.uid.as_str(), salvaged.owned_gpus().len(), salvaged.is_complete()), ("u", 1, false));
    let adopted = record(&[&json!({"adoptedIds": ["id"]})]);
    assert_eq!([&withheld, &adopted, &salvaged].map(Record::is_adopted), [true, true, false]);
    assert!(!withheld.is_complete() && !Record::salvaged("u", Vec::new()).is_only_vfio());
}

#[test]
fn sharers_of_a_partition_continue_from_its_furthest_stage() {
    let made = device(&[&made()]).on_demand().unwrap().1.stage.clone();
    assert!(
        [Stage::Absent, Stage::Creating, Stage::Filling, made]
            .windows(2)
            .all(|two| two[0].progress() < two[1].progress())
    );
}
