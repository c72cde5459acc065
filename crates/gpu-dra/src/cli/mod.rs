//! The command line. A flag that the Go driver also has keeps its name, environment variable and default.

mod completions;
mod controller;
mod domains;
mod endpoint;
mod fabric_manager;
mod gates;
mod imex;
mod inspect;
mod logging;
mod mps;
mod node;
mod places;
mod plugin;
mod standalone;
mod values;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, Parser};
use kubectl::cli::{PreflightOptions, StatusOptions, ValidateOptions};
use process::Fatal;

use self::completions::CompletionsOptions;
use self::controller::{ControllerOptions, HelmHook};
use self::imex::ImexOptions;
use self::inspect::{DevicesOptions, DoctorOptions};
use self::mps::MpsOptions;
use self::plugin::{DomainOptions, PluginOptions};
use self::standalone::{CdiCommand, VolumeCommand};

/// A Kubernetes DRA driver for NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "gpu-dra", version)]
pub enum Command {
    /// Serve this node's GPUs to the kubelet
    Plugin(Box<PluginOptions>),
    /// Serve this node's claims for ComputeDomains, and choose its nvidia-imex
    ComputeDomainPlugin(Box<DomainOptions>),
    /// Publish IMEX channels for each NVLink clique, serve ComputeDomains, and evict pods from faulty GPUs
    Controller(Box<ControllerOptions>),
    /// Run this node's nvidia-imex
    ImexDaemon(ImexOptions),
    /// Run the MPS control daemons of this node's claims
    Mps(MpsOptions),
    /// Show this node's GPUs and partitions, with their links, health and holders
    Devices(DevicesOptions),
    /// Check this node and its cluster, and name the fix for each failure
    Doctor(Box<DoctorOptions>),
    /// Show who holds which GPUs across the cluster, what is free, and why claims wait
    Status(StatusOptions),
    /// Check the claims, device classes and configs in manifests, without a cluster
    Validate(ValidateOptions),
    /// Show what a move to gpu-dra would break in this cluster, and the commands for the move
    Preflight(PreflightOptions),
    /// Print a completion script for a shell
    Completions(CompletionsOptions),
    /// The library volume, for hosts without Kubernetes
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// CDI specs, for Podman and Docker hosts
    #[command(subcommand)]
    Cdi(CdiCommand),
    /// Remove what the plugin has left on this node. It takes the plugin's flags
    CleanNode(Box<PluginOptions>),
    /// Remove what compute-domain-plugin has left on this node. It takes that plugin's flags
    CleanComputeDomains(Box<DomainOptions>),
    /// What the chart's hooks run
    #[command(hide = true, subcommand)]
    HelmHook(HelmHook),
    /// The child process that has NVML loaded
    #[command(hide = true)]
    NvmlWorker,
    /// The child process that has libnvfm loaded
    #[command(hide = true)]
    FabricManagerCall { call: String },
    /// The child process that binds, unbinds or resets a PCI device
    #[command(hide = true)]
    WriteToSysfs { file: PathBuf, text: String },
    /// Runs a program chrooted to the driver root
    #[command(hide = true)]
    InRoot {
        root: PathBuf,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
}

impl Command {
    pub fn run(self) -> Result<(), Fatal> {
        match self {
            Self::Plugin(flags) => flags.run(),
            Self::Controller(flags) => flags.run(),
            Self::ComputeDomainPlugin(flags) => flags.run(),
            Self::CleanComputeDomains(flags) => flags.clean_node(),
            Self::ImexDaemon(flags) => flags.run(),
            Self::Mps(flags) => flags.run(),
            Self::Devices(flags) => flags.run(),
            Self::Doctor(flags) => flags.run(),
            Self::Status(flags) => flags.run(),
            Self::Validate(flags) => flags.run(),
            Self::Preflight(flags) => flags.run(),
            Self::Completions(flags) => completions::run(&flags, &Self::command()),
            Self::Volume(command) => command.run(),
            Self::Cdi(command) => command.run(),
            Self::CleanNode(flags) => flags.clean_node(),
            Self::HelmHook(hook) => hook.run(),
            Self::NvmlWorker => Ok(nvidia::serve_worker()?),
            Self::FabricManagerCall { call } => output::print(&::node::FabricManager::answer(&call)?),
            Self::WriteToSysfs { file, text } => output::print(&::node::vfio::write_to_sysfs(&file, &text)),
            Self::InRoot { root, command } => Err(::node::exec_in_root(&root, &command).into()),
        }
    }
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
            .filter(|flag| !["output", "bundle", "cluster"].contains(&flag.get_id().as_str()))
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
