//! Hosts whose GPUs have another kind of driver.

use super::tree::Tree;

/// A kind of host on which no setting or package would help.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsupported {
    /// A Jetson, whose GPU is part of the Tegra chip.
    #[error("this host is a Jetson, whose integrated GPU is not supported")]
    Jetson,
    /// WSL, where Windows drives the GPUs.
    #[error("this host runs under WSL, whose GPUs are not supported")]
    Wsl,
}

impl Unsupported {
    pub(super) fn of(tree: &mut Tree) -> Option<Self> {
        let family = tree.root.read("/sys/devices/soc0/family", 4096).unwrap_or_default();
        if tree.watch("/usr/lib/wsl/lib").is_ok() || tree.root.resolve("/dev/dxg").is_ok() {
            Some(Self::Wsl)
        } else {
            (tree.watch("/etc/nv_tegra_release").is_ok() || family.starts_with(b"Tegra"))
                .then_some(Self::Jetson)
        }
    }
}
