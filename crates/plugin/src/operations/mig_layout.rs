//! Reports the GPUs that differ from the declared MIG layout and, with the operator's consent, repartitions them.

use std::time::Duration;

use kubelet_plugin::NodeMetadata;
use model::devices::gpu_name;
use model::layout::{self, Layout, Target, Verdict};
use nvidia::{Effort, Gpu, Mig, MigEditor, MigError};
use process::Fatal;

use super::operation::{LockedGpu, Operation};
use crate::settings::MigLayout;

/// Returns the Node's layout annotation, or else the Helm value. An invalid annotation is an error: falling back to the
/// Helm value might destroy partitions that the annotation was meant to keep.
pub fn layout_of(settings: &MigLayout, metadata: &NodeMetadata) -> Result<Layout, String> {
    match metadata.annotations.get(layout::ANNOTATION) {
        Some(text) => {
            text.parse().map_err(|cause| format!("the annotation {} is ignored: {cause}", layout::ANNOTATION))
        }
        None => Ok(settings.default.clone()),
    }
}

pub struct Repartition(pub MigLayout);

impl Repartition {
    fn target(&self, gpu: &Gpu, metadata: &NodeMetadata) -> Option<Target> {
        match layout_of(&self.0, metadata).ok()?.verdict(gpu) {
            Verdict::Differs(_, target) if self.0.applies => Some(target),
            _ => None,
        }
    }
}

impl Operation for Repartition {
    fn reason(&self) -> &'static str {
        "MigLayout"
    }

    fn outcome(&self) -> &'static str {
        "repartitioned"
    }

    fn settle_time(&self) -> Option<Duration> {
        Some(self.0.settle_time)
    }

    fn is_due(&self, gpu: &Gpu, metadata: &NodeMetadata) -> bool {
        self.target(gpu, metadata).is_some()
    }

    fn reports(&self, gpus: &[Gpu], metadata: &NodeMetadata) -> Vec<String> {
        let mut reports = Vec::new();
        let layout =
            layout_of(&self.0, metadata).map_err(|mistake| reports.push(mistake)).unwrap_or_default();
        reports.extend(
            layout
                .unmatched(gpus)
                .map(|key| format!("the MIG layout names {key}, which this node does not show")),
        );
        reports.extend(gpus.iter().filter_map(|gpu| match layout.verdict(gpu) {
            Verdict::Impossible(report) | Verdict::Differs(report, _) => Some(report),
            Verdict::Undeclared | Verdict::Matches => (gpu.mig.pending != gpu.mig.enabled).then(|| {
                format!("{} has a MIG mode change pending, which its next reset applies", gpu_name(gpu))
            }),
        }));
        let listed = &self.0.on_demand_profiles;
        let has_none = |gpu: &&Gpu| {
            !listed.is_empty()
                && !gpu.mig.profiles.is_empty()
                && !gpu.mig.profiles.iter().any(|own| listed.contains(&own.name))
        };
        reports.extend(gpus.iter().find(has_none).map(|gpu| {
            let own = Vec::from_iter(gpu.mig.profiles.iter().map(|profile| profile.name.as_str())).join(", ");
            format!(
                "{} has none of the MIG profiles to offer on demand; add one of {own} to mig.profiles",
                gpu_name(gpu)
            )
        }));
        reports
    }

    fn act(&self, locked: &LockedGpu<'_>) -> Result<(), Fatal> {
        locked.require_no_holder(|holder| holder.is_on_demand)?;
        let (uuid, library) = (&locked.gpu.uuid, locked.node.library());
        let mut editor = MigEditor::new(&locked.node.nvml, &library, uuid);
        let held = Vec::from_iter(locked.holders.iter().map(|holder| holder.device.as_str()));
        let target =
            self.target(locked.gpu, locked.metadata).ok_or("it has its layout")?.around(locked.gpu, &held);
        let (mig, coming) = (editor.read()?, target.device_names(locked.gpu));

        // A reboot destroys the partitions but not their claims, which then wait for this operation. So a claim is no
        // obstacle if its device is among those to be created, and nothing has to be destroyed.
        let only_adds =
            mig.instances.iter().all(|instance| instance.computes.is_empty() || target.keeps(&mig, instance));
        locked.require_no_holder(|holder| !only_adds || !coming.contains(&holder.device))?;
        if editor.is_busy()? {
            return Err("a process is running on it".into());
        }
        let changed = change(&mut editor, &mig, &target);
        locked.store.mig_modes.set_ours(uuid, false)?;
        if let Err(MigError::NeedsReset) = changed {
            locked.store.mig_modes.note_fixed(uuid, &locked.node.boot_id)?;
        }
        // Trigger a rescan, even after a change that failed halfway.
        locked.store.changes.note();
        changed?;
        let message = format!(
            "{} has been repartitioned, and has {}",
            gpu_name(locked.gpu),
            Vec::from_iter(coming).join(", ")
        );
        locked.events.note("MigLayoutApplied", &message);
        Ok(())
    }
}

fn change(editor: &mut MigEditor<'_>, mig: &Mig, target: &Target) -> Result<(), MigError> {
    let (kept, doomed): (Vec<_>, Vec<_>) =
        mig.instances.iter().partition(|instance| target.keeps(mig, instance));
    doomed.iter().try_for_each(|instance| editor.destroy(instance.id))?;
    let Target::Partitions(partitions) = target else { return editor.set_mode(false, Effort::FULL) };
    editor.set_mode(true, Effort::FULL)?;
    for (profile, placement) in
        partitions.iter().filter(|(_, at)| kept.iter().all(|instance| instance.placement != *at))
    {
        editor.create(profile.id, *placement)?;
        editor.fill(profile.id, *placement)?;
    }
    Ok(())
}
