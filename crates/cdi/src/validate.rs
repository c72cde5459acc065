//! The checks that a runtime makes when it loads a spec.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use crate::model::is_default;
use crate::{ContainerEdits, Spec, name};

const MAX_ANNOTATION_BYTES: usize = 256 << 10;

/// Why a runtime would drop a spec.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct Invalid {
    /// Where the mistake is, such as `devices[1].containerEdits.env[0]`.
    pub field: String,
    /// What is wrong there.
    pub problem: String,
}

/// Returns an [`Invalid`] unless the condition holds. The texts are only built on failure.
macro_rules! require {
    ($holds:expr, $field:literal, $($problem:tt)+) => {
        if !$holds {
            return Err(Invalid { field: format!($field), problem: format!($($problem)+) });
        }
    };
}

impl Spec {
    /// Finds the first mistake for which a runtime would drop this spec.
    pub fn validate(&self) -> Result<(), Invalid> {
        let (declared, minimum) = (self.cdi_version, self.minimum_version());
        require!(declared >= minimum, "cdiVersion", "is {declared}, but the content needs {minimum}");
        require!(
            name::is_kind(&self.kind),
            "kind",
            "{:?} is not vendor/class: two names that start with a letter, such as example.com/gpu",
            self.kind
        );
        require!(!self.devices.is_empty(), "devices", "needs at least one device");
        check_annotations(&self.annotations, "annotations")?;
        check_edits(&self.container_edits, "containerEdits")?;

        let mut seen = HashSet::new();
        for (i, device) in self.devices.iter().enumerate() {
            let name = &device.name;
            require!(
                name::is_device_name(name),
                "devices[{i}].name",
                "{name:?} must be letters and digits, with `_`, `.`, `:` or `-` between them"
            );
            require!(seen.insert(name), "devices[{i}].name", "{name:?} appears twice");
            require!(!is_default(&device.container_edits), "devices[{i}].containerEdits", "needs an edit");
            check_annotations(&device.annotations, &format!("devices[{i}].annotations"))?;
            check_edits(&device.container_edits, &format!("devices[{i}].containerEdits"))?;
        }
        Ok(())
    }
}

fn check_annotations(annotations: &BTreeMap<String, String>, at: &str) -> Result<(), Invalid> {
    for key in annotations.keys() {
        require!(name::is_annotation_key(key), "{at}", "{key:?} is not a key such as example.com/name");
    }
    let bytes: usize = annotations.iter().map(|(key, value)| key.len() + value.len()).sum();
    require!(
        bytes <= MAX_ANNOTATION_BYTES,
        "{at}",
        "{bytes} bytes are over the limit of {MAX_ANNOTATION_BYTES}"
    );
    Ok(())
}

fn check_edits(edits: &ContainerEdits, at: &str) -> Result<(), Invalid> {
    let is_set = |path: &Path| !path.as_os_str().is_empty();
    check_env(&edits.env, at)?;
    for (i, node) in edits.device_nodes.iter().enumerate() {
        require!(is_set(&node.path), "{at}.deviceNodes[{i}].path", "is empty");
        let access = &node.permissions;
        require!(
            access == "none" || access.chars().all(|c| "rwm".contains(c)),
            "{at}.deviceNodes[{i}].permissions",
            "{access:?} must be letters of `rwm`, or `none`"
        );
    }
    for (i, mount) in edits.mounts.iter().enumerate() {
        require!(is_set(&mount.host_path), "{at}.mounts[{i}].hostPath", "is empty");
        require!(is_set(&mount.container_path), "{at}.mounts[{i}].containerPath", "is empty");
    }
    for (i, hook) in edits.hooks.iter().enumerate() {
        require!(is_set(&hook.path), "{at}.hooks[{i}].path", "is empty");
        check_env(&hook.env, &format!("{at}.hooks[{i}]"))?;
    }
    let (mut on_host, mut inside) = (HashSet::new(), HashSet::new());
    for (i, device) in edits.net_devices.iter().enumerate() {
        for (field, name, seen) in [
            ("hostInterfaceName", &device.host_interface_name, &mut on_host),
            ("name", &device.name, &mut inside),
        ] {
            require!(!name.is_empty(), "{at}.netDevices[{i}].{field}", "is empty");
            require!(seen.insert(name), "{at}.netDevices[{i}].{field}", "{name:?} appears twice");
        }
    }
    if let Some(rdt) = &edits.intel_rdt {
        let id = rdt.clos_id.as_str();
        let is_file_name = id.len() < 4096 && id != "." && id != ".." && !id.contains(['/', '\n']);
        require!(is_file_name || id == "/", "{at}.intelRdt.closID", "must be a file name or `/`");
    }
    Ok(())
}

fn check_env(env: &[String], at: &str) -> Result<(), Invalid> {
    for (i, variable) in env.iter().enumerate() {
        require!(
            variable.find('=').is_some_and(|at| at > 0),
            "{at}.env[{i}]",
            "{variable:?} is not KEY=VALUE"
        );
    }
    Ok(())
}
