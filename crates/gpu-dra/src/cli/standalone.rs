//! Flags of `volume` and `cdi`.

use std::path::PathBuf;

use cdi::Format;
use clap::{Args, Subcommand};
use driver_volume::{DriverVersion, Search};
use kubectl::cli::output;
use output::Output;
use process::Fatal;

use super::node::NodeOptions;
use super::values::absolute;

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Copy a driver's user space into a volume, and print the volume's path
    Build(BuildOptions),
    /// Say whether an image asks for the driver, and print the variables with which it finds the volume
    Env(EnvOptions),
}

#[derive(Subcommand)]
pub enum CdiCommand {
    /// Build the volume, install the hook, and write a spec of kind nvidia.com/gpu
    Generate(GenerateOptions),
}

#[derive(Args)]
pub struct BuildOptions {
    /// The directory that is / to the driver's files
    #[arg(long, default_value = "/", value_name = "DIR")]
    driver_root: PathBuf,
    /// The directory in which to make the volume
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    /// The version to take, if several are installed
    #[arg(long, value_name = "VERSION")]
    driver_version: Option<DriverVersion>,
    /// More directories inside the driver's root to search for its files
    #[arg(long, value_delimiter = ':', value_name = "DIR:DIR")]
    driver_search_path: Vec<PathBuf>,
    /// Also list the files that stay out, and why
    #[arg(long)]
    explain: bool,
}

#[derive(Args)]
pub struct EnvOptions {
    /// An OCI or Docker image config, or what `docker inspect` prints; - for standard input
    file: PathBuf,
    /// text suits `docker run --env-file`
    #[arg(short, long, default_value = "text", value_name = "FORMAT", value_parser = output())]
    output: Output,
}

#[derive(Args)]
pub struct GenerateOptions {
    #[command(flatten)]
    node: NodeOptions,
    /// Where the library volume and the hook go
    #[arg(long, default_value = "/var/lib/gpu-dra/standalone", value_name = "DIR", value_parser = absolute)]
    volume_root: PathBuf,
    /// The spec file, ending in .json or .yaml, such as /var/run/cdi/nvidia.json [default: standard output]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// For standard output: json or yaml
    #[arg(long, default_value = "json", value_name = "FORMAT", conflicts_with = "output")]
    cdi_format: Format,
}

impl VolumeCommand {
    pub fn run(self) -> Result<(), Fatal> {
        match self {
            Self::Build(flags) => {
                let mut search = Search::new(&flags.driver_root);
                (search.version, search.extra_directories) = (flags.driver_version, flags.driver_search_path);
                standalone::volume::build(&search, &flags.output, flags.explain)
            }
            Self::Env(flags) => standalone::volume::env(&flags.file, flags.output),
        }
    }
}

impl CdiCommand {
    pub fn run(self) -> Result<(), Fatal> {
        let Self::Generate(flags) = self;
        standalone::spec::generate(
            &flags.node.into(),
            &flags.volume_root,
            flags.output.as_deref(),
            flags.cdi_format,
        )
    }
}
