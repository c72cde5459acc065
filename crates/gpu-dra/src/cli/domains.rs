//! Flags for ComputeDomains that the controller and the nodes must agree on.

use clap::{Args, ValueEnum};

use super::values::namespace;

#[derive(Args, Debug)]
pub struct SharedDomainOptions {
    /// The driver's namespace, which has the controller's ConfigMaps
    #[arg(long, env = "NAMESPACE", default_value = "gpu-dra", value_name = "NAME", value_parser = namespace)]
    pub namespace: String,
    /// Namespaces whose claims may have allocationMode All, which opens every job's channel
    #[arg(long, env = "ALL_CHANNELS_NAMESPACES", value_delimiter = ',', value_name = "LIST", value_parser = namespace)]
    pub all_channels_namespaces: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "camelCase")]
pub enum ImexMode {
    /// The IMEX pod runs nvidia-imex
    DriverManaged,
    /// The administrator runs nvidia-imex
    HostManaged,
}
