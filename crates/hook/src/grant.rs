//! Grants a new container its devices before its process starts. The plugin need not be running.

use std::io;

use device_cgroup::{Cgroup, Hierarchy, Mode, Rules};

use crate::arguments::Grant;
use crate::error::Error;
use crate::oci::State;
use crate::report::Reporter;
use crate::warnings::Warnings;

/// Fails if the container would start with its devices denied, so that the kubelet retries the start.
pub(crate) fn run(grant: &Grant, reporter: &mut Reporter, warnings: &mut Warnings) -> Result<(), Error> {
    let state = State::read(io::stdin().lock())?;
    let granted = grant_to(state.pid()?, grant, warnings);
    granted.inspect_err(|_| reporter.add_termination_log(&state.config().unwrap_or_default().mounts))
}

fn grant_to(pid: u32, grant: &Grant, warnings: &mut Warnings) -> Result<(), Error> {
    let harmless = match find_rules(pid) {
        Ok(None) => return Ok(()),
        Ok(Some((rules, cgroup))) => match rules.grant(&cgroup, &grant.devices) {
            Err(error) if rules.mode() == Mode::Audit => error,
            result => return Ok(result?),
        },
        // On such a host the plugin cannot install rules either, so nothing is denied.
        Err(error @ device_cgroup::Error::Unavailable(_)) => error,
        Err(error) => return Err(error.into()),
    };
    warnings.0.push(Error::Grant(harmless).to_string());
    Ok(())
}

/// Finds the cgroup of the container's first process, which is at or above all of the container's cgroups.
/// Going by the PID works for any cgroup naming scheme, and for a runtime that adds a nested cgroup.
fn find_rules(pid: u32) -> Result<Option<(Rules, Cgroup)>, device_cgroup::Error> {
    let Ok(hierarchy) = Hierarchy::find("/") else { return Ok(None) };
    let Some(cgroup) = hierarchy.cgroup_of(pid)? else { return Ok(None) };
    Ok(Rules::governing(&cgroup)?.map(|rules| (rules, cgroup)))
}
