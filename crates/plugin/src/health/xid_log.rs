//! Reads XIDs from the kernel log. The read position is stored on disk, so a restart counts no XID twice.

use std::io;
use std::path::PathBuf;

use nvidia::{KernelLog, Logged};
use serde::{Deserialize, Serialize};
use store::{Store, StoredFile};

/// Equal XIDs share one entry, so this is far more than even 32 GPUs need.
const MAX_WAITING: usize = 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LoggedXid {
    pub address: String,
    pub instance_id: Option<u32>,
    pub code: u64,
    pub count: u64,
    /// The entries of the `repaired` annotation that are known to be older than this XID.
    pub earlier_repairs: Vec<String>,
    /// Whether the GPU may have been reset since this XID. A reset leaves no trace in the kernel log.
    pub is_replayed: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Progress {
    boot_id: String,
    /// The sequence number of the first unread record.
    next_sequence: u64,
    /// The entries of the `repaired` annotation at the last read.
    repairs: Vec<String>,
    /// The XIDs that can't be handled until their GPUs answer.
    waiting: Vec<LoggedXid>,
}

pub struct XidLog {
    pub source: PathBuf,
    progress_file: StoredFile<Progress>,
    log: Option<KernelLog>,
    progress: Progress,
    saved: Progress,
    /// Whether the next records may have been logged while no GPU was watched.
    has_gap: bool,
}

impl XidLog {
    /// Replays all of this boot's log if `resumes` is false or the progress file can't be read.
    pub fn new(source: PathBuf, store: &Store, resumes: bool) -> Self {
        let progress_file = store.kernel_log();
        let stored: Progress = progress_file.read().ok().flatten().unwrap_or_default();
        // Keep the known repairs even for a replay, or an old annotation entry would count as the repair of any XID.
        let progress =
            if resumes { stored } else { Progress { repairs: stored.repairs, ..Default::default() } };
        Self { source, progress_file, log: None, saved: progress.clone(), progress, has_gap: true }
    }

    pub fn note_gap(&mut self) {
        self.has_gap = true;
    }

    /// Reads the new records, and queues their XIDs.
    pub fn read(&mut self, boot_id: &str, repairs: &[String]) -> io::Result<()> {
        let progress = &mut self.progress;
        if progress.boot_id != boot_id {
            let repairs = std::mem::take(&mut progress.repairs);
            *progress = Progress { boot_id: boot_id.into(), repairs, ..Default::default() };
            self.log = None;
        }
        let is_replayed = std::mem::take(&mut self.has_gap) || self.log.is_none();
        progress.waiting.iter_mut().for_each(|xid| xid.is_replayed |= is_replayed);
        let mut log = self.log.take().map_or_else(|| KernelLog::open(&self.source), Ok)?;
        let records = log.read()?;
        self.log = Some(log);

        let earlier_repairs = if is_replayed { progress.repairs.clone() } else { repairs.into() };
        progress.repairs = repairs.into();
        for (sequence, record) in records {
            if sequence < progress.next_sequence {
                continue;
            }
            progress.next_sequence = sequence + 1;
            let Logged::Xid { address, instance_id, code } = record else {
                progress.waiting.clear();
                continue;
            };
            let (address, earlier_repairs) = (address.to_string(), earlier_repairs.clone());
            let new = LoggedXid { address, instance_id, code, count: 1, earlier_repairs, is_replayed };
            let is_same = |old: &LoggedXid| {
                (&old.address, old.instance_id, old.code) == (&new.address, instance_id, code)
            };
            match progress.waiting.iter().position(is_same) {
                Some(at) => progress.waiting[at] = LoggedXid { count: progress.waiting[at].count + 1, ..new },
                None if progress.waiting.len() < MAX_WAITING => progress.waiting.push(new),
                None => {}
            }
        }
        Ok(())
    }

    /// Treats the XIDs of excluded or absent GPUs as replayed, since such a GPU may also be reset unnoticed.
    pub fn note_unwatched(&mut self, is_unwatched: impl Fn(&LoggedXid) -> bool) {
        self.progress.waiting.iter_mut().for_each(|xid| xid.is_replayed |= is_unwatched(xid));
    }

    /// Removes and returns the queued XIDs that can be handled now, oldest first.
    pub fn take(&mut self, is_due: impl Fn(&LoggedXid) -> bool) -> Vec<LoggedXid> {
        self.progress.waiting.extract_if(.., |xid| is_due(xid)).collect()
    }

    /// Saving is best-effort: after a failed write, the next plugin only replays more of the log.
    pub fn save(&mut self) {
        if self.progress != self.saved && self.progress_file.write(&self.progress).is_ok() {
            self.saved = self.progress.clone();
        }
    }
}
