//! The command line. A flag that the Go driver has too keeps its name, variable and default.

mod controller;
mod gates;
mod logging;
mod mig;
mod node;
mod places;
mod plugin;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
pub use controller::ControllerOptions;
pub use logging::Logging;
pub use mig::{LayoutMode, MigOptions};
pub use node::{HostSocket, NodeOptions, absolute};
pub use places::PlaceOptions;
pub use plugin::{HealthOptions, MpsForShares, PluginOptions, Shares};

use crate::commands::{cdi, completions, devices, doctor, helm_hooks, mps, status, validate, volume};

/// A Kubernetes DRA driver for NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "gpu-dra", version)]
pub enum Command {
    /// Serve this node's GPUs to the kubelet
    Plugin(Box<PluginOptions>),
    /// Publish IMEX channels for each NVLink clique of the cluster
    Controller(ControllerOptions),
    /// Run the MPS control daemons of this node's claims
    Mps(mps::Options),
    /// Show this node's GPUs and partitions, with their links, health and holders
    Devices(devices::Options),
    /// Check this node and its cluster, and name the fix for each failure
    Doctor(doctor::Options),
    /// Show who holds which GPUs across the cluster, what is free, and why claims wait
    Status(status::Options),
    /// Check the claims, device classes and configs in manifests, without a cluster
    Validate(validate::Options),
    /// Print a completion script for a shell
    Completions(completions::Options),
    /// The library volume, for hosts without Kubernetes
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// CDI specs, for Podman and Docker hosts
    #[command(subcommand)]
    Cdi(CdiCommand),
    /// Remove what the plugin has left on this node. It takes the plugin's flags
    CleanNode(Box<PluginOptions>),
    /// What the chart's hooks run
    #[command(hide = true, subcommand)]
    HelmHook(helm_hooks::Hook),
    /// The child process that has NVML loaded
    #[command(hide = true)]
    NvmlWorker,
    /// Runs a program chrooted to the driver root
    #[command(hide = true)]
    InRoot {
        root: PathBuf,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
}

impl Command {
    /// Parses this process's arguments, or exits. As a kubectl plugin, its help shows what people type.
    pub fn from_arguments() -> Self {
        let program = std::env::args_os().next().unwrap_or_default();
        let mut definition = Self::command();
        if Path::new(&program).ends_with("kubectl-gpu_dra") {
            definition = definition.bin_name("kubectl gpu-dra");
        }
        Self::from_arg_matches(&definition.get_matches()).unwrap_or_else(|error| error.exit())
    }
}

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Copy a driver's user space into a volume, and print the volume's path
    Build(volume::BuildOptions),
    /// Say whether an image asks for the driver, and print the variables with which it finds the volume
    Env(volume::EnvOptions),
}

#[derive(Subcommand)]
pub enum CdiCommand {
    /// Build the volume, install the hook, and write a spec of kind nvidia.com/gpu
    Generate(cdi::Options),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_the_plugin_s_pod_the_node_s_commands_find_its_settings() {
        let program = Command::command();
        let flags = |name| program.find_subcommand(name).unwrap().get_arguments();
        for flag in flags("doctor")
            .chain(flags("devices"))
            .filter(|flag| !["output", "bundle"].contains(&flag.get_id().as_str()))
        {
            let plugins = flags("plugin").find(|other| other.get_long() == flag.get_long()).unwrap();
            assert_eq!(flag.get_env(), plugins.get_env());
            assert!(
                flag.get_default_values().is_empty()
                    || flag.get_default_values() == plugins.get_default_values()
            );
        }
    }

    #[test]
    fn every_flag_is_in_the_manual() {
        fn check(command: &clap::Command, manual: &str) {
            for flag in command.get_arguments().filter_map(clap::Arg::get_long) {
                let mut words = manual.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
                assert!(words.any(|word| word.strip_prefix("--") == Some(flag)), "the manual lacks --{flag}");
            }
            command.get_subcommands().for_each(|command| check(command, manual));
        }
        let read =
            |page| std::fs::read_to_string(format!("{}/../../docs/{page}", env!("CARGO_MANIFEST_DIR")));
        check(
            &Command::command(),
            &["configuration.md", "commands.md"].map(|page| read(page).unwrap()).concat(),
        );
    }
}
