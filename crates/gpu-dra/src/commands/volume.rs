//! `gpu-dra volume build` and `gpu-dra volume env`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use driver_volume::{DriverVersion, ImageConfig, MAX_IMAGE_CONFIG_BYTES, Search, Store};
use serde_json::json;

use super::{Output, print, warn};
use crate::Fatal;

#[derive(clap::Args)]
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

pub fn build(options: &BuildOptions) -> Result<(), Fatal> {
    let mut search = Search::new(&options.driver_root);
    search.version.clone_from(&options.driver_version);
    search.extra_directories.clone_from(&options.driver_search_path);
    let driver = search.find().map_err(|not_found| match not_found.unsupported {
        Some(host) => host.to_string(),
        None => format!("{not_found}\nCheck --driver-root, or add --driver-search-path"),
    })?;
    warn(driver.missing());
    driver.left_out().iter().filter(|_| options.explain).for_each(|file| eprintln!("left out {file}"));
    let volume = Store::open(&options.output)?.build(&driver)?;
    print(&format!("{}\n", volume.path().display()))
}

#[derive(clap::Args)]
pub struct EnvOptions {
    /// An OCI or Docker image config, or what `docker inspect` prints; - for standard input
    file: PathBuf,
    /// text suits `docker run --env-file`
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: Output,
}

pub fn env(options: &EnvOptions) -> Result<(), Fatal> {
    let image = read_image(&options.file).map_err(|cause| format!("{}: {cause}", options.file.display()))?;
    let variables: Vec<_> = image.environment().into_iter().filter(|_| image.needs_driver()).collect();
    if let Output::Json = options.output {
        let env = BTreeMap::from_iter(variables);
        return print(&format!("{:#}\n", json!({"needsDriver": image.needs_driver(), "env": env})));
    }
    if let Some((name, _)) = variables.iter().find(|(_, value)| value.contains(char::is_control)) {
        return Err(
            format!("the image's {name} has a line break or another control character; use -o json").into()
        );
    }
    let verdict = if image.needs_driver() { "asks" } else { "does not ask" };
    let lines: String = variables.iter().map(|(name, value)| format!("{name}={value}\n")).collect();
    print(&format!("# The image {verdict} for the NVIDIA driver.\n{lines}"))
}

fn read_image(path: &Path) -> Result<ImageConfig, Fatal> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
    let mut text = Vec::new();
    source.take(MAX_IMAGE_CONFIG_BYTES as u64 + 1).read_to_end(&mut text)?;
    Ok(ImageConfig::parse(&text)?)
}
