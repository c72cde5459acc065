//! MPS: the control daemons for a claim's devices, and the CDI edits that connect each container to its daemon.

mod daemons;
mod plan;

use cdi::ContainerEdits;
use model::plan::Draft;
use model::record::{HeldDevice, Record};
use node::NodeSnapshot;
use node::specs::edits::bind;

use self::daemons::Daemons;
use self::plan::Planner;
use super::effect::{Effect, Readiness};
use crate::context::Context;
use crate::error::Error;

pub struct Mps;

impl Effect for Mps {
    fn plan(&self, context: &Context, draft: &mut Draft<'_>) -> Result<(), Error> {
        let planner = Planner { policy: context.policy, daemons: &context.daemons };
        planner.plan(draft).map_err(|refusal| Error::Refused(refusal.into()))
    }

    fn admit(&self, context: &Context, record: &mut Record, _: &NodeSnapshot) -> Result<(), Error> {
        Daemons(context).check_namespaces(record)
    }

    fn apply(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        Ok(Daemons(context).write_specs(record, node)?)
    }

    fn readiness(&self, context: &Context, record: &Record) -> Result<Readiness, Error> {
        Ok(Daemons(context).readiness(record)?)
    }

    fn cdi_edits(&self, device: &HeldDevice, edits: &mut ContainerEdits) {
        let Some(mps) = &device.mps else { return };
        edits.env.push(format!("CUDA_MPS_PIPE_DIRECTORY={}", hook::Mps::PIPE_DIRECTORY));
        if mps.is_share {
            let threads = mps
                .thread_percentage
                .map(|percentage| format!("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={percentage}"));
            // A share's daemon has only this device, so its ordinal is 0.
            let memory = mps.memory_limit_mib.map(|mib| format!("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0={mib}M"));
            edits.env.extend(threads.into_iter().chain(memory));
        }
        let [pipe, shm] = hook::Mps::staged(&mps.daemon);
        edits.mounts.extend([bind(&mps.pipe, &pipe, "rw"), bind(&mps.shm, &shm, "rw")]);
    }

    fn hooks(&self, _: &Context, record: &Record) -> Vec<Vec<String>> {
        Vec::from_iter((!record.daemons().is_empty()).then(|| hook::Mps.to_arguments()))
    }

    /// Rewrites a daemon's spec if it is missing, or if a driver swap has brought a new volume.
    fn maintain(&self, context: &Context, record: &Record, node: Option<&NodeSnapshot>) -> Result<(), Error> {
        let Some(node) = node else { return Ok(()) };
        if !record.daemons().is_empty() {
            let _gpus = context.store.claims.lock_gpus(record)?;
            Daemons(context).write_specs(record, node)?;
        }
        Ok(())
    }

    fn needs_detach(&self, _: &Context, record: &Record) -> bool {
        !record.daemons().is_empty()
    }

    /// Stops the daemons without waiting for the driver. During maintenance, they would block unloading the module.
    fn detach(&self, context: &Context, record: &Record) -> Result<(), Error> {
        Daemons(context).stop_daemons(record)
    }

    fn sweep(&self, context: &Context, _: Option<&NodeSnapshot>) -> Result<(), Error> {
        Daemons(context).stop_unused()
    }
}
