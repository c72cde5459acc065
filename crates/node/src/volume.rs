//! Chooses the library volume for the loaded kernel module.

use driver_volume::{Driver, Manifest, NotFound, Store, Volume};

use crate::unavailable::Unavailable;

/// Builds a volume from the host's driver files if they match the module and are complete. Otherwise uses the saved
/// volume.
pub fn choose(
    found: Result<Driver, Box<NotFound>>,
    store: &Store,
    warnings: &mut Vec<String>,
) -> Result<Volume, Unavailable> {
    let version =
        found.as_ref().map_or_else(|not_found| not_found.wanted.as_ref(), |driver| Some(driver.version()));
    let saved = version.and_then(|version| store.saved(version));
    let (saved, reason) = match (found, saved) {
        (Ok(driver), Some(saved)) if is_remnant_of(&driver.manifest(), saved.manifest()) => {
            (saved, "some of its files are gone from the host".to_owned())
        }
        (Ok(driver), saved) => {
            warnings.extend(driver.missing().iter().map(ToString::to_string));
            match (store.build(&driver), saved) {
                (Err(error), Some(saved)) => (saved, error.to_string()),
                (built, _) => return Ok(built?),
            }
        }
        (Err(not_found), _) if let Some(host) = not_found.unsupported => return Err(host.into()),
        (Err(not_found), Some(saved)) => {
            let other = not_found.other_version.map(|version| format!("the host's files are {version}"));
            (saved, other.unwrap_or("its files are gone from the host".into()))
        }
        (Err(not_found), None) => {
            return Err(match (&not_found.wanted, &not_found.other_version) {
                (Some(loaded), Some(installed)) => {
                    Unavailable::Mismatch { loaded: loaded.to_string(), installed: installed.to_string() }
                }
                _ => Unavailable::NoDriver(not_found),
            });
        }
    };
    warnings.push(format!("serving the saved copy of driver {}: {reason}", saved.manifest().driver_version));
    Ok(saved)
}

/// Whether the host has lost files of the saved version. An upgrade removes the old version's packages one by one, and
/// may already have replaced other files.
fn is_remnant_of(on_disk: &Manifest, saved: &Manifest) -> bool {
    let version = saved.driver_version.to_string();
    saved.items.keys().any(|path| path.contains(&version) && !on_disk.items.contains_key(path))
}
