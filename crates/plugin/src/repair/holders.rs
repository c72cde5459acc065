//! The processes that have a GPU open before its reset, and how to make them close it.

use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use node::gpu_processes::{PERSISTENCED, Process, WORKER, users_of};
use nvidia::Gpu;
use prepare::Context;
use process::Fatal;

use super::dcgm;
use crate::operations::LockedGpu;

/// A minute, because a DCGM pod has 30 s to stop.
const CLOSING: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(500)).with_max_times(120);

/// The holders that close a GPU on request.
#[derive(Default)]
pub struct Daemons {
    pub has_persistenced: bool,
    pub has_dcgm: bool,
}

/// Fails with the name of any other holder, before anything has been changed.
pub fn daemons_on(context: &Context, locked: &LockedGpu<'_>, gpus: &[&Gpu]) -> Result<Daemons, Fatal> {
    let mut daemons = Daemons::default();
    for process in others_on(context, locked, gpus)? {
        match process.name.as_str() {
            PERSISTENCED => daemons.has_persistenced = true,
            name if process.pod.is_some() && dcgm::can_pause(name, locked.metadata) => {
                daemons.has_dcgm = true
            }
            // The daemon stops if the node has no multi-node job, and a later attempt then finds the GPU closed.
            imex::PROCESS_NAME if let Some(daemon) = &context.imex_daemon => {
                daemon.ask_for_a_pause()?;
                return Err(
                    format!("{process} has it open, and stops once no claim has an IMEX channel").into()
                );
            }
            _ => return Err(in_the_way(&process)),
        }
    }
    Ok(daemons)
}

pub fn wait_for_daemons(context: &Context, locked: &LockedGpu<'_>, gpus: &[&Gpu]) -> Result<(), Fatal> {
    let have_closed =
        || others_on(context, locked, gpus)?.first().map_or(Ok(()), |process| Err(in_the_way(process)));
    have_closed.retry(CLOSING).sleep(std::thread::sleep).call()
}

/// The last check, once the plugin's own workers have closed the GPUs. It trusts no process's name.
pub fn require_none(context: &Context, locked: &LockedGpu<'_>, gpus: &[&Gpu]) -> Result<(), Fatal> {
    all_on(context, locked, gpus)?.first().map_or(Ok(()), |process| Err(in_the_way(process)))
}

/// Leaves out the plugin's NVML workers.
fn others_on(context: &Context, locked: &LockedGpu<'_>, gpus: &[&Gpu]) -> Result<Vec<Process>, Fatal> {
    Ok(all_on(context, locked, gpus)?.into_iter().filter(|process| process.name != WORKER).collect())
}

fn all_on(context: &Context, locked: &LockedGpu<'_>, gpus: &[&Gpu]) -> Result<Vec<Process>, Fatal> {
    Ok(users_of(&context.containers, locked.node, gpus)
        .map_err(|cause| format!("cannot tell which processes have it open: {cause}"))?)
}

fn in_the_way(process: &Process) -> Fatal {
    format!("{process} has it open").into()
}
