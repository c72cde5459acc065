//! Records, their index by GPU, and their locks.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;

use model::domains::DomainClaim;
use model::record::{HeldDevice, Record};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::{new_store, record};
use crate::{DomainClaims, Error, Store};

fn holder(store: &Store, new: &Record) -> Option<String> {
    match store.claims.lock_if_free(new) {
        Ok(_) => None,
        Err(Error::Held { holder_uid, .. }) => Some(holder_uid),
        Err(other) => panic!("{other}"),
    }
}

/// Mostly shares, which have the most ways to agree and to differ.
fn any_device() -> impl Strategy<Value = HeldDevice> {
    let place =
        prop::sample::select(vec![None, None, Some((0, 2)), Some((0, 2)), Some((1, 1)), Some((2, 1))]);
    let slice =
        prop::sample::select(vec![None, None, Some(nvidia::TimeSlice::Short), Some(nvidia::TimeSlice::Long)]);
    (0..2, place, prop::bool::weighted(0.9), slice, prop::bool::weighted(0.1)).prop_map(
        |(gpu, place, is_share, slice, has_mps)| {
            let mps = json!({"daemon": "d", "pipe": "/p", "shm": "/s", "multiUser": false, "isShare": true});
            let device = json!({
                "request": "r",
                "name": format!("gpu-{gpu}{}", place.map(|place| format!("-mig-{place:?}")).unwrap_or_default()),
                "uuid": format!("GPU-{gpu}"),
                "partition": place.map(|(start, size)| json!({"placement": {"start": start, "size": size}})),
                "shareId": is_share.then_some("s"),
                "timeSlice": slice,
                "mps": has_mps.then_some(mps),
            });
            serde_json::from_value(device).unwrap()
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_claim_is_refused_exactly_if_some_holder_excludes_it(
        steps in prop::collection::vec((0..12, prop::collection::vec(any_device(), 1..3)), 40),
    ) {
        let ((_plugins, store), mut held) = (new_store(), BTreeMap::<String, Record>::new());
        for (number, devices) in steps {
            let new = Record::new(&format!("u{number}"), "boot", devices);
            if let Some(old) = held.remove(&new.uid) {
                store.claims.release(&old.uid, Some(&old)).unwrap();
                continue;
            }
            let is_excluded = held.values().flat_map(Record::owned).any(|old| new.owned().any(|own| old.excludes(own)));
            prop_assert_eq!(store.claims.acquire(&new).is_err(), is_excluded);
            held.extend((!is_excluded).then(|| (new.uid.clone(), new)));
        }
    }
}

#[test]
fn a_claim_holds_its_gpus_until_it_is_released_with_or_without_its_record() {
    for has_record in [true, false] {
        let ((_plugins, store), a, other) =
            (new_store(), record("a", &["G0", "G1"]), record("other", &["G2"]));
        [&a, &a, &other].into_iter().for_each(|claim| drop(store.claims.acquire(claim).unwrap()));
        assert_eq!(
            ["G0", "G1", "G3"].map(|gpu| holder(&store, &record("b", &[gpu])).is_some()),
            [true, true, false]
        );
        assert_eq!((store.claims.records_on("G1").unwrap(), store.claims.has("a")), (vec![a.clone()], true));

        store.claims.release("a", Some(&a).filter(|_| has_record)).unwrap();
        assert_eq!((store.claims.uids().unwrap(), store.claims.has("a")), (vec!["other".into()], false));
        assert!(["G0", "G1", "G9"].iter().all(|gpu| store.claims.holders(gpu).unwrap().is_empty()));
        assert_eq!(store.claims.records_on("G2").unwrap(), [other]);
    }
}

#[test]
fn a_gpu_stays_locked_while_its_claim_is_checked_and_written() {
    let ((_plugins, store), a) = (new_store(), record("a", &["G0", "G1"]));
    let is_locked =
        |gpu| fs::File::open(store.directory.join("holders").join(gpu)).unwrap().try_lock().is_err();
    for lock in [
        crate::claims::Claims::lock_gpus,
        crate::claims::Claims::lock_if_free,
        crate::claims::Claims::acquire,
    ] {
        let locks = lock(&store.claims, &a).unwrap();
        assert!(is_locked("G0") && is_locked("G1"));
        drop(locks);
        assert!(!is_locked("G0"));
    }
}

#[test]
fn a_claim_and_the_node_each_have_one_owner() {
    let (_plugins, store) = new_store();
    let _held = [store.locks.try_claim("a").unwrap().unwrap(), store.locks.try_ownership().unwrap().unwrap()];
    assert!(store.locks.try_claim("a").unwrap().is_none() && store.locks.try_ownership().unwrap().is_none());
}

#[test]
fn a_damaged_record_comes_back_from_its_latest_copy_or_else_holds_its_gpus_whole() {
    let ((_plugins, store), mut a) = (new_store(), record("a", &["G0", "G1"]));
    let (path, copy) = (store.directory.join("claims/a.json"), store.directory.join("holders/G0/a"));
    store.claims.acquire(&record("other", &["G2"])).unwrap();
    for name in ["a-long-first-name", "short"] {
        a.name = name.into();
        store.claims.acquire(&a).unwrap();
        assert_eq!(store.claims.read_as_stored("a").unwrap().as_ref(), Some(&a));
        assert_eq!(fs::read(&copy).unwrap(), fs::read(&path).unwrap());
        fs::write(&path, "{").unwrap();
        assert_eq!(store.claims.read("a").unwrap().as_ref(), Some(&a));
    }
    assert_eq!(fs::read(store.claims.set_aside("a").unwrap()).unwrap(), b"{");

    fs::write(&copy, "{").unwrap();
    let salvaged = store.claims.read("a").unwrap().unwrap();
    assert!(salvaged.salvaged && salvaged.owned_gpus() == ["G0", "G1"].into());
    store.claims.write_record(&salvaged).unwrap();
    assert_eq!(holder(&store, &record("b", &["G1"])).as_deref(), Some("a"));
}

#[test]
fn the_copy_follows_the_record_of_a_claim_with_one_gpu_too() {
    let ((_plugins, store), mut a) = (new_store(), record("a", &["G0"]));
    store.claims.acquire(&a).unwrap();
    a.devices[0].power = Some(Default::default());
    store.claims.write(&a).unwrap();
    assert_eq!(store.claims.salvage("a").unwrap(), a);
}

#[test]
fn a_holder_that_cannot_be_read_still_holds_and_one_without_a_record_does_not() {
    let (_plugins, store) = new_store();
    let (path, b) = (store.directory.join("claims/a.json"), record("b", &["G0"]));
    store.claims.acquire(&record("a", &["G0"])).unwrap();
    fs::write(&path, r#"{"version": 99}"#).unwrap();
    assert!(holder(&store, &b).is_some() && store.claims.records_on("G0").is_err());
    fs::remove_file(&path).and_then(|()| symlink(&path, &path)).unwrap();
    assert!(holder(&store, &b).is_some() && store.claims.has("a"));
    fs::remove_file(&path).unwrap();
    assert_eq!(holder(&store, &b), None);

    fs::write(store.directory.join("holders/G1"), "").unwrap();
    assert!(store.claims.holders("G1").is_err() && store.claims.write(&record("c", &["G1"])).is_err());
    assert!(store.claims.release("c", None).is_err() && store.claims.has("c"));
}

#[test]
fn a_record_gets_the_lowest_version_whose_readers_can_undo_it() {
    let (_plugins, store) = new_store();
    let vfio =
        json!({"address": "0000:1a:00.0", "prefersIommufd": false, "hasApiDevice": false, "nodes": []});
    for (of_device, of_claim, version) in [
        (json!({}), json!({}), 1),
        (json!({"timeSlice": nvidia::TimeSlice::Long}), json!({}), 2),
        (json!({"power": {}}), json!({}), 3),
        (json!({"share": {"memoryMib": 1, "isHardLimit": true}}), json!({}), 3),
        (json!({"vfio": vfio}), json!({}), 4),
        (json!({}), json!({"fabric": {"isActive": true}}), 4),
    ] {
        let mut fields = json!(record("a", &["G0"]));
        fields["devices"][0].as_object_mut().unwrap().extend(of_device.as_object().cloned().unwrap());
        fields.as_object_mut().unwrap().extend(of_claim.as_object().cloned().unwrap());
        let a: Record = serde_json::from_value(fields).unwrap();
        store.claims.write_record(&a).unwrap();
        let stored = fs::read_to_string(store.directory.join("claims/a.json")).unwrap();
        assert!(stored.contains(&format!(r#""version":{version},"#)), "{stored}");
        assert_eq!(store.claims.read_as_stored("a").unwrap(), Some(a));
    }
}

#[test]
fn a_record_without_devices_or_with_a_path_for_a_uuid_is_damaged_and_a_large_one_is_not() {
    let (_plugins, store) = new_store();
    for (gpus, is_sound) in [(&[][..], false), (&[""], false), (&["../G0"], false), (&["G-0"; 2000], true)] {
        store.claims.write_record(&record("a", gpus)).unwrap();
        assert_eq!(store.claims.read_as_stored("a").is_ok(), is_sound);
    }
}

#[test]
fn only_a_record_with_something_to_undo_waits_for_the_disk() {
    let ((_plugins, store), mut a) = (new_store(), record("a", &["G0"]));
    // `/dev/null` takes any write, but refuses a sync.
    let write = |record: &Record| {
        symlink("/dev/null", store.directory.join("claims/a.new")).unwrap();
        store.claims.write_record(record)
    };
    assert!(write(&a).is_ok());
    a.devices[0].power = Some(Default::default());
    assert!(write(&a).is_err());
    assert!(crate::files::sync_parent(&store.directory.join("missing/file")).is_err());
}

#[test]
fn a_half_written_record_is_removed_only_if_nothing_is_writing_it() {
    let (_plugins, store) = new_store();
    let [left, in_use] = ["a", "b"].map(|uid| store.directory.join(format!("claims/{uid}.new")));
    [&left, &in_use].into_iter().for_each(|path| fs::write(path, "").unwrap());
    store.claims.acquire(&record("c", &["G0"])).unwrap();
    let _writer = store.locks.try_claim("b").unwrap();
    store.claims.remove_leftovers().unwrap();
    assert_eq!((left.exists(), in_use.exists(), store.claims.has("c")), (false, true, true));
}

#[test]
fn a_release_is_pending_from_when_it_is_added_until_it_is_removed() {
    let (_plugins, Store { pending_releases: pending, .. }) = new_store();
    pending.add("a").and_then(|()| pending.add("a")).unwrap();
    assert_eq!(
        (pending.contains("a"), pending.contains("b"), pending.uids().unwrap()),
        (true, false, vec!["a".into()])
    );
    assert_eq!(
        [pending.remove("a").unwrap(), pending.remove("a").unwrap(), pending.contains("a")],
        [true, false, false]
    );
}

#[test]
fn the_go_drivers_checkpoint_is_due_until_adopted_and_stays_until_its_claims_end() {
    let (_plugins, Store { takeover, claims, directory, .. }) = new_store();
    assert!(!takeover.is_due());
    fs::write(directory.join("checkpoint.json"), "").unwrap();
    fs::create_dir(directory.join("dra-device-metadata")).unwrap();
    takeover.conclude().unwrap();
    assert!(takeover.is_due());
    for (checksum, is_due) in [("other", true), ("same", false)] {
        takeover.note("same".into(), vec!["a".into()]).unwrap();
        takeover.reset_if_checkpoint_changed(checksum).unwrap();
        assert_eq!(takeover.is_due(), is_due);
    }
    claims.acquire(&record("a", &["G0"])).unwrap();
    takeover.conclude().unwrap();
    assert_eq!((takeover.adopted(), takeover.go_checkpoint().exists()), (vec!["a".into()], true));
    claims.release("a", None).and_then(|()| takeover.conclude()).unwrap();
    assert!(!takeover.go_checkpoint().exists() && !directory.join("dra-device-metadata").exists());
}

#[test]
fn only_damage_makes_a_compute_domains_record_count_as_none() {
    let plugins = tempfile::tempdir().unwrap();
    let claims = DomainClaims::new(plugins.path());
    let (file, a) = (claims.record("a"), DomainClaim { boot_id: "boot".into(), ..Default::default() });
    claims.create().and_then(|()| file.write(&a)).unwrap();
    assert_eq!(claims.read("a").unwrap().as_ref(), Some(&a));
    assert_eq!((claims.of_boot("boot").unwrap(), claims.of_boot("later").unwrap()), (vec![a], Vec::new()));
    fs::write(file.path(), "").unwrap();
    assert_eq!(claims.read("a").unwrap(), None);
    fs::write(file.path(), r#"{"version": 2}"#).unwrap();
    assert!(claims.read("a").is_err() && claims.of_boot("later").is_err());
}
