//! Reads what a GPU loses in a reset or an unbind, and gives it back afterwards. Each step can be repeated.

use model::repair::Restore;
use node::NodeSnapshot;
use nvidia::{Effort, Gpu, GpuInstance, MigEditor, PowerChange, SettingError};
use process::Fatal;

/// A faulty GPU may not tell its settings. The second value names those that will be lost for that reason.
pub fn read(node: &NodeSnapshot, gpu: &Gpu, has_persistenced: bool) -> (Restore, Vec<&'static str>) {
    fn known<T>(
        lost: &mut Vec<&'static str>,
        name: &'static str,
        answer: Result<T, SettingError>,
    ) -> Option<T> {
        lost.extend(matches!(answer, Err(SettingError::Nvml(_))).then_some(name));
        answer.ok()
    }
    let (card, mut lost) = (node.settings(&gpu.uuid), Vec::new());
    let is_others =
        |instance: &&GpuInstance| !node.holdings.made.contains(&(gpu.uuid.clone(), instance.placement));
    let restore = Restore {
        driver_load: node.driver_load.clone(),
        persistence: card.persistence().unwrap_or(has_persistenced),
        // An administrator may have asked for the reset in order to leave MIG mode.
        instances: gpu.mig.instances.iter().filter(is_others).filter(|_| gpu.mig.pending).cloned().collect(),
        compute_mode: known(&mut lost, "compute mode", card.compute_mode()),
        time_slice: known(&mut lost, "time slice", card.time_slice()),
        power_milliwatts: known(&mut lost, "power limit", card.power_ranges())
            .and_then(|ranges| ranges.limit_milliwatts),
    };
    (restore, lost)
}

pub fn apply(node: &NodeSnapshot, gpu: &Gpu, restore: &Restore) -> Result<(), Fatal> {
    let card = node.settings(&gpu.uuid);
    // First, because a GPU that nothing keeps open forgets its other settings.
    let persistence = if restore.persistence { card.set_persistence(true) } else { Ok(()) };
    create_partitions(node, gpu, &restore.instances)?;
    if let Some(mode) = restore.compute_mode.filter(|mode| card.compute_mode().as_ref() != Ok(mode)) {
        card.set_compute_mode(mode)?;
    }
    if let Some(slice) = restore.time_slice.filter(|slice| card.time_slice().as_ref() != Ok(slice)) {
        card.set_time_slice(slice)?;
    }
    let differs =
        |limit: &u32| !card.power_ranges().is_ok_and(|ranges| ranges.limit_milliwatts == Some(*limit));
    if let Some(limit) = restore.power_milliwatts.filter(differs) {
        card.change_power(PowerChange::Limit(limit))?;
    }
    Ok(persistence?)
}

fn create_partitions(node: &NodeSnapshot, gpu: &Gpu, wanted: &[GpuInstance]) -> Result<(), Fatal> {
    if wanted.is_empty() {
        return Ok(());
    }
    let library = node.library();
    let mut editor = MigEditor::new(&node.nvml, &library, &gpu.uuid);
    editor.set_mode(true, Effort::FULL)?;
    let mig = editor.read()?;
    for GpuInstance { profile_id, placement, computes, .. } in wanted {
        let existing = mig.instance_at(*profile_id, *placement).map(|instance| instance.computes.len());
        if existing.is_none() {
            // Someone has partitioned the GPU differently since.
            if mig.instances.iter().any(|instance| instance.placement.overlaps(*placement)) {
                continue;
            }
            editor.create(*profile_id, *placement)?;
        }
        // A partition's name has its compute instance's ID, and the driver gives those out in order.
        let mut computes = Vec::from_iter(computes);
        computes.sort_by_key(|compute| compute.id);
        for compute in computes.iter().skip(existing.unwrap_or(0)) {
            editor.add_compute(*profile_id, *placement, compute.slices)?;
        }
    }
    Ok(())
}
