//! `gpu-dra`: the kubelet plugin, the controller and the commands.

mod claims;
mod cli;
mod commands;
mod controller;
mod device_plugins;
mod devices;
mod faults;
mod host;
mod imex;
mod layout;
mod log_once;
mod mirror;
mod node;
mod overrides;
mod plugin;
mod runtime;
mod specs;

use std::process::ExitCode;

use crate::cli::{CdiCommand, Command, VolumeCommand};

/// The name in ResourceSlices and DeviceClasses, and in users' manifests.
const DRIVER_NAME: &str = "gpu.nvidia.com";

/// This binary, even after its file was replaced.
const THIS_PROGRAM: &str = "/proc/self/exe";

/// Ends a command. Every error's text already has its cause.
type Fatal = Box<dyn std::error::Error + Send + Sync>;

fn run(command: Command) -> Result<(), Fatal> {
    match command {
        Command::Plugin(options) => plugin::run(*options),
        Command::Controller(options) => controller::run(options),
        Command::Mps(options) => commands::mps::run(options),
        Command::Devices(options) => commands::devices::run(&options),
        Command::Doctor(options) => commands::doctor::run(&options),
        Command::Status(options) => commands::status::run(&options),
        Command::Validate(options) => commands::validate::run(&options),
        Command::Completions(options) => commands::completions::run(&options),
        Command::Volume(VolumeCommand::Build(options)) => commands::volume::build(&options),
        Command::Volume(VolumeCommand::Env(options)) => commands::volume::env(&options),
        Command::Cdi(CdiCommand::Generate(options)) => commands::cdi::generate(&options),
        Command::CleanNode(options) => plugin::clean_up::run(*options),
        Command::HelmHook(hook) => commands::helm_hooks::run(hook),
        Command::NvmlWorker => Ok(nvidia::serve_worker()?),
        Command::InRoot { root, command } => Err(node::exec_in_root(&root, &command).into()),
    }
}

fn main() -> ExitCode {
    match run(Command::from_arguments()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gpu-dra: {error}");
            ExitCode::FAILURE
        }
    }
}
