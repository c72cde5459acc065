//! Rewrites paths from one view of a directory tree to another.

use std::path::{Path, PathBuf};

use crate::{ContainerEdits, HookName, Spec};

/// Which of an edit's paths a [`RootTransform`] rewrites.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The paths that the runtime resolves on the host.
    Host,
    /// The paths inside the container.
    Container,
}

/// Moves paths from under one root to under another: from `/driver-root`, where a plugin sees the
/// driver, to `/run/nvidia/driver`, where the runtime does.
///
/// Roots match whole components. Each path is moved once, by the longest root that holds it.
#[derive(Clone, Debug)]
pub struct RootTransform {
    side: Side,
    roots: Vec<(PathBuf, PathBuf)>,
}

impl RootTransform {
    /// A transform from one root to another.
    pub fn new(side: Side, from: impl Into<PathBuf>, to: impl Into<PathBuf>) -> Self {
        Self { side, roots: Vec::new() }.and(from, to)
    }

    /// Adds a further pair of roots, such as a `dev` directory that lives apart from the driver.
    #[must_use]
    pub fn and(mut self, from: impl Into<PathBuf>, to: impl Into<PathBuf>) -> Self {
        self.roots.push((from.into(), to.into()));
        self
    }

    /// Rewrites all of a spec's edits, and raises its version if the result needs that.
    pub fn apply(&self, spec: &mut Spec) {
        self.apply_to_edits(&mut spec.container_edits);
        for device in &mut spec.devices {
            self.apply_to_edits(&mut device.container_edits);
        }
        spec.cdi_version = spec.cdi_version.max(spec.minimum_version());
    }

    /// Rewrites one set of edits. Variables and mount options are left alone.
    pub fn apply_to_edits(&self, edits: &mut ContainerEdits) {
        let on_host = self.side == Side::Host;
        for node in &mut edits.device_nodes {
            if on_host {
                let host_path = self.path(node.host_path.as_ref().unwrap_or(&node.path));
                node.host_path = (host_path != node.path).then_some(host_path);
            } else {
                node.path = self.path(&node.path);
            }
        }
        for mount in &mut edits.mounts {
            let path = if on_host { &mut mount.host_path } else { &mut mount.container_path };
            *path = self.path(path);
        }
        for hook in &mut edits.hooks {
            let runs_inside = hook.hook_name == HookName::StartContainer;
            let arguments_are_inside = runs_inside || hook.hook_name == HookName::CreateContainer;
            if runs_inside != on_host {
                hook.path = self.path(&hook.path);
            }
            if arguments_are_inside != on_host {
                hook.args.iter_mut().for_each(|argument| *argument = self.argument(argument));
            }
        }
    }

    /// One path, moved if it lies under one of the roots.
    pub fn path(&self, path: &Path) -> PathBuf {
        let matches = self.roots.iter().filter_map(|(from, to)| Some((to, path.strip_prefix(from).ok()?)));
        match matches.min_by_key(|(_, rest)| rest.components().count()) {
            Some((to, rest)) => to.components().chain(rest.components()).collect(),
            None => path.to_owned(),
        }
    }

    /// Hooks take a symlink as the argument `target::link`, so both halves are rewritten.
    fn argument(&self, argument: &str) -> String {
        let halves = argument.splitn(2, "::").map(|half| self.path(Path::new(half)).display().to_string());
        halves.collect::<Vec<_>>().join("::")
    }
}
