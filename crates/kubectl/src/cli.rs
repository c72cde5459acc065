//! The command line of `kubectl gpu-dra`. `gpu-dra` has these commands too.

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser};
use output::{Fatal, Output};

use crate::{Access, doctor, preflight, status, validate};

/// Inspects a cluster that has gpu-dra, a DRA driver for NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "kubectl-gpu_dra", bin_name = "kubectl gpu-dra", version)]
pub enum Command {
    /// Show the cluster's GPUs, their problems, and why claims wait
    Status(StatusOptions),
    /// Check the cluster and each GPU node, and name the fix for each failure
    Doctor(DoctorOptions),
    /// Show what a move to gpu-dra would break in this cluster, and the commands for the move
    Preflight(PreflightOptions),
    /// Check the claims, device classes and configs in manifests, without a cluster
    Validate(ValidateOptions),
}

impl Command {
    pub fn run(self) -> Result<(), Fatal> {
        match self {
            Self::Status(flags) => flags.run(),
            Self::Doctor(flags) => doctor::run(&flags.access, flags.format.output),
            Self::Preflight(flags) => flags.run(),
            Self::Validate(flags) => flags.run(),
        }
    }
}

pub fn output() -> impl TypedValueParser<Value = Output> {
    let choose = |name: String| if name.eq_ignore_ascii_case("json") { Output::Json } else { Output::Text };
    PossibleValuesParser::new(["text", "json"]).map(choose)
}

#[derive(Args)]
struct Format {
    /// How the result is written
    #[arg(short, long, default_value = "text", value_name = "FORMAT", value_parser = output(), ignore_case = true)]
    output: Output,
}

#[derive(Args)]
pub struct StatusOptions {
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    query: status::Query,
    #[command(flatten)]
    format: Format,
}

impl StatusOptions {
    pub fn run(self) -> Result<(), Fatal> {
        status::run(&self.access, &self.query, self.format.output)
    }
}

#[derive(Args)]
pub struct DoctorOptions {
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub struct PreflightOptions {
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    target: preflight::Target,
    #[command(flatten)]
    format: Format,
}

impl PreflightOptions {
    pub fn run(self) -> Result<(), Fatal> {
        preflight::run(&self.access, &self.target, self.format.output)
    }
}

#[derive(Args)]
pub struct ValidateOptions {
    /// YAML or JSON manifests of up to 8 MiB each; - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl ValidateOptions {
    pub fn run(self) -> Result<(), Fatal> {
        validate::run(&self.files, self.format.output)
    }
}
