//! The format of stored JSON objects: a checksum, a version, the content, and any fields that a later release added.
//!
//! The checksum is the first field and covers the bytes after it, so it also catches damage that still parses. The
//! first release wrote the checksum and version only in claim records, so a file without them counts as version 1.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use model::hash::checksum;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{Error, Unreadable, at};
use crate::files::{remove, replace};

const OPENING: &[u8] = b"{\"checksum\":\"";
const DIGITS: usize = 16;
/// The size limit of a stored file. A record with the maximum of 32 devices takes about 10 KiB.
const MAX_BYTES: u64 = 1 << 20;
const USUAL_BYTES: usize = 4096;

#[derive(Serialize, Deserialize)]
pub(crate) struct Envelope<T> {
    /// Declared only so that the checksum is not kept as an unknown field. It is checked and written as raw bytes.
    #[serde(default, rename = "checksum", skip_serializing)]
    _checksum: serde::de::IgnoredAny,
    #[serde(default)]
    version: u32,
    #[serde(flatten)]
    pub content: T,
}

impl<T> Envelope<T> {
    pub fn new(version: u32, content: T) -> Self {
        Self { _checksum: serde::de::IgnoredAny, version, content }
    }

    pub fn to_bytes(&self) -> serde_json::Result<Vec<u8>>
    where
        T: Serialize,
    {
        let rest = [b"\",", &serde_json::to_vec(self)?[1..]].concat();
        Ok([OPENING, checksum(&rest).as_bytes(), &rest].concat())
    }

    /// Verifies the checksum and parses the file. `known` is the latest version that this release can read.
    pub fn parse(bytes: &[u8], known: u32) -> Result<Self, Unreadable>
    where
        T: DeserializeOwned,
    {
        #[derive(Deserialize)]
        struct Versioned {
            #[serde(default)]
            version: u32,
        }
        let damaged = |error: serde_json::Error| Unreadable::Damaged(error.to_string());
        let is_right = |(sum, rest): (&[u8], &[u8])| sum == checksum(rest.trim_ascii_end()).as_bytes();
        if bytes
            .strip_prefix(OPENING)
            .is_some_and(|rest| !rest.split_at_checked(DIGITS).is_some_and(is_right))
        {
            return Err(Unreadable::Damaged("its checksum is wrong".into()));
        }
        match serde_json::from_slice(bytes).map_err(damaged)? {
            Versioned { version } if version > known => Err(Unreadable::Newer { found: version, known }),
            _ => serde_json::from_slice(bytes).map_err(damaged),
        }
    }
}

/// Returns `None` if there is no such file.
pub(crate) fn read_bytes(path: &Path) -> Result<Option<Vec<u8>>, Error> {
    let mut bytes = Vec::with_capacity(USUAL_BYTES);
    match File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
        Ok(_) => Ok(Some(bytes)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::Io(path.into(), error)),
    }
}

/// A file that stores one `T`, which must be a struct. Only one writer may use it at a time.
#[derive(Clone)]
pub struct StoredFile<T> {
    path: PathBuf,
    /// Whether writes are synced to disk, so that they survive a power cut.
    is_synced: bool,
    content: PhantomData<fn() -> T>,
}

#[derive(Serialize, Deserialize)]
struct WithUnknown<T> {
    #[serde(flatten)]
    known: T,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl<T: Serialize + DeserializeOwned> StoredFile<T> {
    const VERSION: u32 = 1;

    pub fn new(path: PathBuf, is_synced: bool) -> Self {
        Self { path, is_synced, content: PhantomData }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns `None` if there is no such file.
    pub fn read(&self) -> Result<Option<T>, Error> {
        Ok(self.read_whole()?.map(|whole| whole.known))
    }

    /// Replaces the file atomically, and keeps the fields that a later release has added to it.
    pub fn write(&self, known: &T) -> Result<(), Error> {
        let unknown = self.read_whole().ok().flatten().map(|whole| whole.unknown).unwrap_or_default();
        let envelope = Envelope::new(Self::VERSION, WithUnknown { known, unknown });
        let write = || replace(&self.path, &envelope.to_bytes()?, self.is_synced);
        write().map_err(at(&self.path))
    }

    pub fn remove(&self) -> Result<(), Error> {
        remove(&self.path)
    }

    fn read_whole(&self) -> Result<Option<WithUnknown<T>>, Error> {
        let parsed = read_bytes(&self.path)?.map(|bytes| Envelope::parse(&bytes, Self::VERSION)).transpose();
        let parsed = parsed.map_err(|cause| at(&self.path)(io::Error::new(ErrorKind::InvalidData, cause)))?;
        Ok(parsed.map(|envelope| envelope.content))
    }
}

#[cfg(test)]
mod tests {
    use model::faults::{Cause, Faults};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_later_releases_fields_and_causes_outlast_a_rewrite_and_damage_is_noticed() {
        let directory = tempfile::tempdir().unwrap();
        let file = StoredFile::<Faults>::new(directory.path().join("faults.json"), false);
        assert_eq!(file.read().unwrap(), None);
        let fault = json!({"gpu": "GPU-1", "name": "gpu-0", "since": "2026-01-01T00:00:00Z", "cause": {"melted": {"at": 9}}, "heat": 1});
        std::fs::write(file.path(), json!({"faults": [fault], "later": [1]}).to_string()).unwrap();
        let faults = file.read().unwrap().unwrap();
        assert!(matches!(faults.iter().next().unwrap().cause, Cause::Unknown(_)));

        file.write(&faults).unwrap();
        let text = std::fs::read_to_string(file.path()).unwrap();
        let stored: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(
            [&stored["faults"][0], &stored["later"], &stored["version"]],
            [&fault, &json!([1]), &json!(1)]
        );
        for (text, cause) in [
            (text.replace("GPU-1", "GPU-2"), "checksum"),
            (r#"{"version": 2}"#.into(), "format 2"),
            (json!({"faults": [fault]}).to_string().replace("melted", "xid"), "damaged"),
        ] {
            std::fs::write(file.path(), text).unwrap();
            assert!(file.read().unwrap_err().to_string().contains(cause));
        }
    }
}
