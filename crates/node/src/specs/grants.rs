//! The hooks that let a container open its devices under enforcement.

use std::cell::LazyCell;
use std::path::PathBuf;

use cdi::{ContainerEdits, Spec, SpecDir};
use device_cgroup::{Cgroup, Device, Error, Rules};

use super::edits;

/// Specs have these hooks while the node has rules, whatever this pod's own mode. So two pods that
/// overlap in a rollout write the same specs.
#[derive(Clone)]
pub struct GrantHook {
    pub program: PathBuf,
    /// Where the rules would be. `None` if there can be none.
    pub root: Option<Cgroup>,
}

impl GrantHook {
    /// Gives each device that has nodes its hook, or takes that away.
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

    /// The same for a file, which needs neither the driver nor a record. The caller holds its lock.
    pub fn refresh(&self, specs: &SpecDir, name: &str) -> Result<(), cdi::FileError> {
        specs.read(name)?.map_or(Ok(()), |spec| specs.write(name, &self.apply(spec)).map(drop))
    }

    fn is_needed(&self) -> bool {
        match self.root.as_ref().map(Rules::find) {
            None | Some(Ok(None) | Err(Error::Unavailable(_))) => false,
            Some(Ok(Some(_))) => true,
            // A needless hook does no harm, unless its program is missing.
            Some(Err(_)) => self.program.exists(),
        }
    }
}

/// The devices behind these edits' nodes.
pub fn numbers(edits: &ContainerEdits) -> impl Iterator<Item = Device> {
    let nodes = edits.device_nodes.iter().filter(|node| node.major != 0);
    nodes.filter_map(|node| Some(Device::character(node.major.try_into().ok()?, node.minor.try_into().ok()?)))
}
