//! What is stored about each GPU.

use std::fs;

use model::hand_over::HandOver;
use model::repair::{Repair, Restore};
use model::vfio::Binding;
use nvidia::{ComputeMode, TimeSlice};

use super::new_store;
use crate::{GpuSettings, Store};

#[test]
fn a_reset_is_under_way_while_its_restore_is_stored_for_this_load_of_the_driver() {
    let (_plugins, Store { repairs, directory, .. }) = new_store();
    let restore = Restore {
        driver_load: "load".into(),
        persistence: true,
        instances: Vec::new(),
        compute_mode: None,
        time_slice: None,
        power_milliwatts: None,
    };
    let stored = repairs.update("G0", |repair| repair.restore = Some(restore.clone())).unwrap();
    assert_eq!((stored.restore, repairs.gpus().unwrap()), (Some(restore), vec!["G0".into()]));
    let asked = [("G0", "load"), ("G0", "later"), ("G1", "load")];
    assert_eq!(asked.map(|(gpu, load)| repairs.is_under_way(gpu, load).unwrap()), [true, false, false]);

    repairs.update("G0", |repair| *repair = Repair::default()).unwrap();
    assert!(repairs.gpus().unwrap().is_empty());
    fs::write(directory.join("repairs/G0.json"), "{").unwrap();
    assert!(repairs.is_under_way("G0", "load").is_err());
}

#[test]
fn a_binding_lasts_for_its_boot_and_a_damaged_one_for_any() {
    let (_plugins, Store { vfio_bindings: bindings, .. }) = new_store();
    let address = "0000:1a:00.0".parse().unwrap();
    let (file, binding) =
        (bindings.file(address), Binding { claim: "a".into(), boot_id: "boot".into(), ..Default::default() });
    file.write(&binding).unwrap();
    assert_eq!(bindings.all(|| "boot".into()).unwrap(), [(address, binding)].into());
    assert_eq!(bindings.get(address, "later").unwrap(), None);
    fs::write(file.path(), "{").unwrap();
    assert_eq!(bindings.get(address, "later").unwrap().unwrap().claim, "");
    file.remove().unwrap();
    fs::create_dir(file.path()).unwrap();
    assert!(bindings.get(address, "boot").is_err());
}

#[test]
fn a_gpu_needs_its_check_until_each_release_is_removed_and_its_findings_can_be_read() {
    let (_plugins, Store { hand_overs, directory, .. }) = new_store();
    let found = HandOver { driver_load: "load".into(), is_withdrawn: true, ..Default::default() };
    hand_overs.add_release("G0", "a").and_then(|()| hand_overs.set("G0", &found)).unwrap();
    assert_eq!(
        (hand_overs.releases("G0").unwrap(), hand_overs.get("G0", "load")),
        (vec!["a".into()], Some(found))
    );
    let anew = HandOver { driver_load: "later".into(), ..Default::default() };
    assert_eq!(hand_overs.get("G0", "later"), Some(anew));

    hand_overs.remove_release("G0", "a").unwrap();
    fs::write(directory.join("hand-over/G0.json"), "{").unwrap();
    assert_eq!((hand_overs.releases("G0").unwrap(), hand_overs.get("G0", "load")), (Vec::new(), None));
    hand_overs.clear().unwrap();
    assert!(hand_overs.get("G0", "load").is_some());
}

#[test]
fn original_settings_last_until_they_are_restored_or_the_driver_is_reloaded() {
    let (_plugins, Store { saved_settings: saved, .. }) = new_store();
    let original =
        GpuSettings { time_slice: Some(TimeSlice::Long), compute_mode: Some(ComputeMode::Default) };
    saved.set("G0", "load", original).unwrap();
    assert_eq!(
        ["load", "later"].map(|load| saved.get("G0", || load.into())),
        [original, GpuSettings::default()]
    );
    assert_eq!(saved.gpus().unwrap(), ["G0"]);
    saved.set("G0", "load", GpuSettings::default()).unwrap();
    assert!(saved.gpus().unwrap().is_empty());
}

#[test]
fn another_process_sees_who_switched_a_mig_mode_and_that_something_changed() {
    let (plugins, store) = new_store();
    let Store { mig_modes, changes, .. } = Store::new(plugins.path(), store.driver);
    for is_ours in [true, false] {
        store.mig_modes.set_ours("G0", is_ours).unwrap();
        assert_eq!(mig_modes.is_ours("G0"), is_ours);
    }
    let before = changes.latest();
    store.mig_modes.note_fixed("G0", "boot").unwrap();
    assert_eq!(["boot", "later"].map(|boot| mig_modes.is_fixed("G0", boot)), [true, false]);
    assert_ne!(changes.latest(), before);
}
