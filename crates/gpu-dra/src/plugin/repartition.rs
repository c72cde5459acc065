//! Gives one withdrawn GPU its declared layout, if nobody is using it.

use nvidia::{Gpu, Mig, MigEditor, MigError};

use crate::Fatal;
use crate::claims::{FULL_EFFORT, Ledger};
use crate::devices::{gpu_name, is_on};
use crate::layout::Target;
use crate::node::NodeSnapshot;

/// `allocated` has the node's allocated devices, each with its claim. A kill at any step leaves a GPU
/// that still differs, and the next try goes on from there.
pub fn apply(
    node: &NodeSnapshot,
    ledger: &Ledger,
    gpu: &Gpu,
    target: &Target,
    mut allocated: Vec<(String, String)>,
) -> Result<(), Fatal> {
    let _lock = ledger.lock_gpu(&gpu.uuid)?;
    allocated.retain(|(device, _)| is_on(device, gpu));
    // A claim that was deleted by force may still have containers.
    for record in ledger.holders(&gpu.uuid)?.iter().map(|uid| ledger.read(uid)) {
        let Some(record) = record? else { continue };
        let held = record.owned().filter(|device| device.uuid == gpu.uuid);
        if let Some(device) = held.clone().find(|device| device.on_demand().is_some()) {
            return Err(
                format!("claim {}/{} has {}, on demand", record.namespace, record.name, device.name).into()
            );
        }
        allocated.extend(
            held.map(|device| (device.name.clone(), format!("{}/{}", record.namespace, record.name))),
        );
    }

    let library = node.library();
    let mut editor = MigEditor::new(&node.nvml, &library, &gpu.uuid);
    let mig = editor.read()?;
    // A reboot takes the partitions and leaves their claims, which wait for exactly this. So a claim
    // is no obstacle if its device is among those to be made, and nothing is to be destroyed.
    let target =
        &target.around(gpu, &allocated.iter().map(|(device, _)| device.as_str()).collect::<Vec<_>>());
    let only_adds =
        mig.instances.iter().all(|instance| instance.computes.is_empty() || target.keeps(&mig, instance));
    let coming = target.device_names(gpu);
    if let Some((device, claim)) = allocated.iter().find(|(device, _)| !only_adds || !coming.contains(device))
    {
        return Err(format!("claim {claim} has {device}").into());
    }
    if editor.is_busy()? {
        return Err("a process is running on it".into());
    }

    let changed = change(&mut editor, &mig, target);
    ledger.set_mode_is_ours(&gpu.uuid, false)?;
    if let Err(MigError::NeedsReset) = changed {
        ledger.note_mode_is_fixed(&gpu.uuid, &node.boot_id)?;
    }
    ledger.note_change();
    changed?;
    tracing::info!("{} has been repartitioned", gpu_name(gpu));
    Ok(())
}

fn change(editor: &mut MigEditor<'_>, mig: &Mig, target: &Target) -> Result<(), MigError> {
    let (kept, doomed): (Vec<_>, Vec<_>) =
        mig.instances.iter().partition(|instance| target.keeps(mig, instance));
    doomed.iter().try_for_each(|instance| editor.destroy(instance.id))?;
    let Target::Partitions(partitions) = target else { return editor.set_mode(false, FULL_EFFORT) };
    editor.set_mode(true, FULL_EFFORT)?;
    for (profile, placement) in
        partitions.iter().filter(|(_, at)| kept.iter().all(|instance| instance.placement != *at))
    {
        editor.create(profile.id, *placement)?;
        editor.fill(profile.id, *placement)?;
    }
    Ok(())
}
