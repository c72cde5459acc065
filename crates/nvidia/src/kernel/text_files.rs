//! Reading the small text files of `/proc` and `/sys`. A file that can't be read counts as absent.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::Duration;

/// These files are a few hundred bytes.
const MAX_FILE_BYTES: u64 = 64 << 10;
/// A GPU without persistence mode takes up to 3 s to wake, and may have to wait for another GPU.
const DRIVER_READ_LIMIT: Duration = Duration::from_secs(10);

/// The value of a `Key: value` line.
pub(super) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

pub(super) fn read(path: &Path) -> Option<String> {
    let mut bytes = Vec::with_capacity(2048);
    File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim_end().into())
}

/// Reads a file that can't change while `epoch` stays the same. If the read fails, as for a lack of file descriptors, the
/// last content stands, so that the failure does not look like a change.
pub(super) fn read_constant(path: PathBuf, epoch: &str) -> Option<String> {
    static LAST: Mutex<BTreeMap<PathBuf, (String, String)>> = Mutex::new(BTreeMap::new());
    let (text, mut last) = (read(&path), LAST.lock().unwrap_or_else(PoisonError::into_inner));
    match text {
        Some(text) => Some(text).inspect(|text| drop(last.insert(path, (epoch.into(), text.clone())))),
        None => last.get(&path).filter(|(then, _)| then == epoch).map(|(_, text)| text.clone()),
    }
}

/// Reads, with a timeout, a file whose content the driver fetches from the GPU. A file whose last read is
/// still stuck is skipped, so that threads don't pile up.
pub(super) fn read_from_driver(path: PathBuf) -> Option<String> {
    static IN_FLIGHT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let in_flight = || IN_FLIGHT.lock().unwrap_or_else(PoisonError::into_inner);
    in_flight().insert(path.clone()).then_some(())?;
    let (answer, answered) = mpsc::channel();
    std::thread::spawn(move || {
        let text = read(&path);
        in_flight().remove(&path);
        answer.send(text)
    });
    answered.recv_timeout(DRIVER_READ_LIMIT).ok()?
}

pub(super) fn list(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// The `N` of each entry named `<prefix>N` in a directory.
pub(super) fn numbered(directory: &Path, prefix: &str) -> Vec<u32> {
    list(directory).iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect()
}
