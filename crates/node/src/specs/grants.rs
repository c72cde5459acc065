//! The grant hooks, which let a container open its devices while device cgroup rules are enforced.

use std::cell::LazyCell;
use std::path::PathBuf;

use cdi::{ContainerEdits, Spec, SpecDir};
use device_cgroup::{Cgroup, Device, Error, Rules};

use super::edits;

/// Adds grant hooks to specs while the node has enforcement rules, regardless of this pod's own enforcement mode. Two
/// pods that overlap in a rollout therefore write the same specs.
#[derive(Clone)]
pub struct GrantHook {
    pub program: PathBuf,
    /// The cgroup to which the rules would be attached. `None` if the node can't have rules.
    pub root: Option<Cgroup>,
}

impl GrantHook {
    /// Adds a grant hook to each device that has device nodes, or removes the hooks if they are not needed.
    pub fn apply(&self, mut spec: Spec) -> Spec {
        let is_needed = LazyCell::new(|| self.is_needed());
        for edits in spec.devices.iter_mut().map(|device| &mut device.container_edits) {
            edits.hooks.retain(|hook| !hook::Grant::is_in(&hook.args));
            let grant = hook::Grant { devices: numbers(edits).collect() };
            if !grant.devices.is_empty() && *is_needed {
                edits.hooks.push(edits::hook(&self.program, grant.to_arguments()));
            }
        }
        spec
    }

    /// Like [`Self::apply`], for a spec file. This needs neither the driver nor a record. The caller holds the file's
    /// lock.
    pub fn refresh(&self, specs: &SpecDir, name: &str) -> Result<(), cdi::FileError> {
        specs.read(name)?.map_or(Ok(()), |spec| specs.write(name, &self.apply(spec)).map(drop))
    }

    fn is_needed(&self) -> bool {
        match self.root.as_ref().map(Rules::find) {
            None | Some(Ok(None) | Err(Error::Unavailable(_))) => false,
            Some(Ok(Some(_))) => true,
            // If the rules can't be read, add the hook: a needless hook is harmless unless its program is missing.
            Some(Err(_)) => self.program.exists(),
        }
    }
}

/// The major and minor numbers of the device nodes in these edits.
pub fn numbers(edits: &ContainerEdits) -> impl Iterator<Item = Device> {
    let nodes = edits.device_nodes.iter().filter(|node| node.major != 0);
    nodes.filter_map(|node| Some(Device::character(node.major.try_into().ok()?, node.minor.try_into().ok()?)))
}
