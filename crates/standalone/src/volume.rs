//! `gpu-dra volume build` and `gpu-dra volume env`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use driver_volume::{ImageConfig, MAX_IMAGE_CONFIG_BYTES, Search, Store};
use output::Fatal;
use output::{Output, print, warn};
use serde_json::json;

/// Builds the library volume and prints its path. With `explains`, also lists the driver files that are left out.
pub fn build(search: &Search, output: &Path, explains: bool) -> Result<(), Fatal> {
    let driver = search.find().map_err(|not_found| match not_found.unsupported {
        Some(host) => host.to_string(),
        None => format!("{not_found}\nCheck --driver-root, or add --driver-search-path"),
    })?;
    warn(driver.missing());
    driver.left_out().iter().filter(|_| explains).for_each(|file| eprintln!("left out {file}"));
    let volume = Store::open(output)?.build(&driver)?;
    print(&format!("{}\n", volume.path().display()))
}

pub fn env(file: &Path, output: Output) -> Result<(), Fatal> {
    let image = read_image(file).map_err(|cause| format!("{}: {cause}", file.display()))?;
    let variables: Vec<_> = image.environment().into_iter().filter(|_| image.needs_driver()).collect();
    if let Output::Json = output {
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
