//! Grants a new container its devices, before its first instruction and with no help from the plugin.

use std::io;

use device_cgroup::{Cgroup, Hierarchy, Mode, Rules};

use crate::arguments::Grant;
use crate::error::Error;
use crate::oci::State;
use crate::report::Reporter;
use crate::warnings::Warnings;

/// Fails where the container would start and find its devices denied, so that it is tried again.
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
        // Then the plugin could install no rules either.
        Err(error @ device_cgroup::Error::Unavailable(_)) => error,
        Err(error) => return Err(error.into()),
    };
    warnings.0.push(Error::Grant(harmless).to_string());
    Ok(())
}

/// The runtime has put the process where all of the container will be, or above that. Asking where
/// it is works for any naming of cgroups, and for a runtime that adds a cgroup of its own.
fn find_rules(pid: u32) -> Result<Option<(Rules, Cgroup)>, device_cgroup::Error> {
    let Ok(hierarchy) = Hierarchy::find("/") else { return Ok(None) };
    let Some(cgroup) = hierarchy.cgroup_of(pid)? else { return Ok(None) };
    Ok(Rules::governing(&cgroup)?.map(|rules| (rules, cgroup)))
}
