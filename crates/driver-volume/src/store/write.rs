//! Digests and copies of a driver's files.

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Write};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::error::{StoreError, failed_to};
use super::label::{self, Label};
use crate::Manifest;
use crate::find::{Driver, Source};
use crate::stamp::Identity;

pub(super) const DIGEST_DIGITS: usize = 16;

/// A digest of the source files' metadata. It changes whenever their content may have, and reads no file.
pub(super) fn digest_of_identities(driver: &Driver) -> String {
    format!("{:x}", Sha256::digest(format!("{:?}", driver.sources)))
}

/// A digest of the source files' content, independent of where and when they were installed.
pub(super) fn digest_of_content(driver: &Driver) -> Result<String, StoreError> {
    let mut digest = Sha256::new();
    digest.update(manifest_text(driver));
    for source in driver.sources.values() {
        match source {
            Source::File(path, identity) | Source::Program(path, identity, _) => {
                if matches!(source, Source::Program(..)) {
                    digest.update(driver.machine.loader());
                }
                let hash = |file: &File| io::copy(&mut BufReader::with_capacity(1 << 16, file), &mut digest);
                with_source(driver, path, *identity, hash).map_err(failed_to("read", path))?;
            }
            Source::Text(text) => digest.update(text),
            Source::Link(_) => {}
        }
    }
    Ok(format!("{:x}", digest.finalize())[..DIGEST_DIGITS].into())
}

/// Writes a whole volume into the new directory `target`, and syncs it.
pub(super) fn volume(driver: &Driver, target: &Path) -> Result<(), StoreError> {
    for name in ["bin", "lib", "lib64"] {
        create_directories(&target.join(name)).map_err(failed_to("create", target))?;
    }
    let mut unsynced = Vec::new();
    for (name, source) in &driver.sources {
        let mut file = |path: &Path, mode, fill: &dyn Fn(&mut File) -> io::Result<()>| {
            file(path, mode, fill).map(|written| unsynced.push(written))
        };
        let path = target.join(name);
        let mode = if name.starts_with("bin/") || name.starts_with("lib") { 0o755 } else { 0o644 };
        let written = create_directories(path.parent().unwrap_or(target)).and_then(|()| match source {
            Source::File(origin, identity) => file(&path, mode, &|copy| {
                with_source(driver, origin, *identity, |mut original| io::copy(&mut original, copy))
            }),
            Source::Program(origin, identity, interpreter) => file(&path, mode, &|copy| {
                with_source(driver, origin, *identity, |mut original| io::copy(&mut original, copy))?;
                let usual = format!("{:\0<1$}", driver.machine.loader(), interpreter.path.len());
                copy.write_all_at(usual.as_bytes(), interpreter.offset)
            }),
            Source::Text(text) => file(&path, mode, &|copy| copy.write_all(text.as_bytes())),
            Source::Link(link_target) => symlink(link_target, &path),
        });
        written.map_err(failed_to("write", &path))?;
    }
    file(&target.join(Manifest::FILE_NAME), 0o644, |file| file.write_all(manifest_text(driver).as_bytes()))
        // The first sync also commits the other files' metadata, so syncing last is cheaper than after each file.
        .and_then(|manifest| unsynced.iter().chain([&manifest]).try_for_each(File::sync_all))
        .and_then(|()| finish(target))
        .map_err(failed_to("finish", target))
}

/// Moves every file of one tree to the same place in another.
pub(super) fn move_into(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let place = to.join(entry.file_name());
        if entry.file_type()?.is_dir() && place.is_dir() {
            move_into(&entry.path(), &place)?;
        } else {
            fs::rename(entry.path(), place)?;
        }
    }
    Ok(())
}

/// Containers run as any user, so modes are set whatever the umask.
pub(super) fn create_directories(path: &Path) -> io::Result<()> {
    let absent: Vec<_> =
        path.ancestors().take_while(|step| !step.as_os_str().is_empty() && !step.exists()).collect();
    fs::create_dir_all(path)?;
    absent.into_iter().try_for_each(|directory| fs::set_permissions(directory, Permissions::from_mode(0o755)))
}

pub(super) fn file(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<File> {
    let mut file = File::create_new(path)?;
    fill(&mut file)?;
    file.set_permissions(Permissions::from_mode(mode)).map(|()| file)
}

/// Labels a tree for containers, and syncs its directories.
fn finish(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            finish(&entry.path())?;
        } else {
            label::apply(&entry.path(), Label::SharedWithContainers)?;
        }
    }
    label::apply(directory, Label::SharedWithContainers)?;
    File::open(directory)?.sync_all()
}

/// Passes a source file to `consume`, and then fails if the file has changed since the search.
fn with_source<T>(
    driver: &Driver,
    path: &Path,
    expected: Identity,
    consume: impl FnOnce(&File) -> io::Result<T>,
) -> io::Result<()> {
    let file = driver.root.resolve(path)?.open()?;
    consume(&file)?;
    if Identity::from(file.metadata()?) != expected {
        return Err(io::Error::other(format!(
            "{} changed meanwhile; is the driver being installed?",
            path.display()
        )));
    }
    Ok(())
}

fn manifest_text(driver: &Driver) -> String {
    serde_json::to_string_pretty(&driver.manifest()).expect("a manifest is only strings and numbers") + "\n"
}
