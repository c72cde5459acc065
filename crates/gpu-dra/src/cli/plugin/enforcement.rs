//! Flags for enforcement.

use clap::{Args, ValueEnum};
use device_cgroup::Mode;

use crate::cli::values::namespace;

#[derive(Args, Clone, Debug)]
pub struct EnforcementOptions {
    /// What happens when a pod opens a device that it has not claimed
    #[arg(long, env = "ENFORCEMENT", default_value = "off", value_name = "MODE")]
    enforcement: Setting,
    /// Namespaces whose pods may open every device
    #[arg(
        long = "enforcement-exempt-namespaces",
        env = "ENFORCEMENT_EXEMPT_NAMESPACES",
        value_name = "LIST"
    )]
    #[arg(value_delimiter = ',', value_parser = namespace)]
    pub exempt_namespaces: Vec<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Setting {
    /// Nothing
    Off,
    /// It is reported
    Audit,
    /// It is denied and reported
    Enforce,
}

impl EnforcementOptions {
    /// Returns `None` if enforcement is off.
    pub fn mode(&self) -> Option<Mode> {
        match self.enforcement {
            Setting::Off => None,
            Setting::Audit => Some(Mode::Audit),
            Setting::Enforce => Some(Mode::Enforce),
        }
    }
}
