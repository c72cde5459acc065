//! A directory of spec files that a runtime watches.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::{Format, MAX_SPEC_BYTES, ParseError, Spec};

const STAGING: &str = "tmp";

/// A failure with one spec file.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// The name is not a plain file name.
    #[error("{0:?} is not a CDI spec name: it must be a file name")]
    Name(String),
    /// The spec is not valid.
    #[error("invalid CDI spec {path}: {cause}")]
    Content {
        /// The file.
        path: PathBuf,
        /// The mistake.
        cause: ParseError,
    },
    /// A filesystem operation failed.
    #[error("cannot {action} CDI spec {path}: {cause}")]
    Io {
        /// `read`, `write` or `remove`.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// The system's error.
        cause: io::Error,
    },
}

/// A directory of spec files, which are named without their extensions. Each name may have one writer at a
/// time.
#[derive(Clone, Debug)]
pub struct SpecDir {
    directory: PathBuf,
    format: Format,
}

impl SpecDir {
    /// Specs in `directory`, to be written in `format`. The first write creates the directory.
    pub fn new(directory: impl Into<PathBuf>, format: Format) -> Self {
        Self { directory: directory.into(), format }
    }

    /// Where [`write`](Self::write) puts this spec.
    pub fn path(&self, name: &str) -> Result<PathBuf, FileError> {
        self.path_in(name, self.format)
    }

    /// Validates a spec and writes it atomically, unless the file already has the same content.
    ///
    /// A copy in the other format is removed, because runtimes ignore a device that two files define. Nothing
    /// is synced to disk, so write the specs again after a reboot.
    pub fn write(&self, name: &str, spec: &Spec) -> Result<PathBuf, FileError> {
        let path = self.path(name)?;
        let text = match spec.render(self.format) {
            Ok(text) => text,
            Err(invalid) => return Err(FileError::Content { path, cause: invalid.into() }),
        };
        if !read_bounded(&path).is_ok_and(|current| current == text.as_bytes())
            && let Err(cause) = self.replace(&path, &text)
        {
            return Err(FileError::Io { action: "write", path, cause });
        }
        self.remove_in(name, self.format.other())?;
        Ok(path)
    }

    /// Reads a spec in whichever format it was written.
    pub fn read(&self, name: &str) -> Result<Option<Spec>, FileError> {
        for format in [self.format, self.format.other()] {
            let path = self.path_in(name, format)?;
            match read_bounded(&path) {
                Ok(text) => {
                    return Spec::parse(&text).map(Some).map_err(|cause| FileError::Content { path, cause });
                }
                Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                Err(cause) => return Err(FileError::Io { action: "read", path, cause }),
            }
        }
        Ok(None)
    }

    /// Removes a spec in both formats. A missing one is no error.
    pub fn remove(&self, name: &str) -> Result<(), FileError> {
        let _ = fs::remove_file(self.path(name)?.with_extension(STAGING));
        self.remove_in(name, Format::Json)?;
        self.remove_in(name, Format::Yaml)
    }

    /// Writes a staging file and renames it. Runtimes ignore the staging file's extension. The staging name
    /// is fixed, so the next write or removal cleans up after a crash.
    fn replace(&self, path: &Path, text: &str) -> io::Result<()> {
        let staging = path.with_extension(STAGING);
        let make_directory = || DirBuilder::new().recursive(true).mode(0o755).create(&self.directory);
        let mut file =
            File::create(&staging).or_else(|_| make_directory().and_then(|()| File::create(&staging)))?;
        file.write_all(text.as_bytes())
            .and_then(|()| file.set_permissions(Permissions::from_mode(0o644)))
            .and_then(|()| fs::rename(&staging, path))
            .inspect_err(|_| drop(fs::remove_file(&staging)))
    }

    fn remove_in(&self, name: &str, format: Format) -> Result<(), FileError> {
        let path = self.path_in(name, format)?;
        match fs::remove_file(&path) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(FileError::Io { action: "remove", path, cause })
            }
            _ => Ok(()),
        }
    }

    fn path_in(&self, name: &str, format: Format) -> Result<PathBuf, FileError> {
        if name.is_empty() || name.contains(['/', '\0']) {
            return Err(FileError::Name(name.into()));
        }
        Ok(self.directory.join(format!("{name}.{}", format.extension())))
    }
}

/// Reads one byte past the limit, so that [`Spec::parse`] can report an oversized file.
fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    File::open(path)?.take(MAX_SPEC_BYTES as u64 + 1).read_to_end(&mut text)?;
    Ok(text)
}
