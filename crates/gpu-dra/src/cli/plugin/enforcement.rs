//! Flags for enforcement.

use clap::{Args, ValueEnum};
use device_cgroup::Mode;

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

/// Rejects patterns such as `gpu-*`. A pattern would match nothing, and the pods that it was meant for would be denied.
fn namespace(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    let is_name = name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-');
    is_name.then(|| name.into()).ok_or("give each namespace's whole name, as in gpu-operator,monitoring")
}
