//! Loads and saves a node's state.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use super::state::{CHANGING, CLIENTS, DIRECTORY, HOLDERS, JOURNAL, State};
use super::tree;

impl State {
    /// Reads the state of the node at `root`.
    pub fn load(root: &Path) -> io::Result<Self> {
        Self::parse(&fs::read_to_string(root.join(DIRECTORY).join("state"))?)
            .ok_or_else(|| io::Error::other("its state file is damaged"))
    }

    /// Changes the state under a lock, and brings `/proc`, `/sys` and `/dev` into line.
    pub fn update<T>(root: &Path, change: impl FnOnce(&mut Self) -> T) -> io::Result<T> {
        let lock = File::open(root.join(DIRECTORY))?;
        lock.lock()?;
        let mut state = Self::load(root)?;
        let result = change(&mut state);
        state.save(root)?;
        Ok(result)
    }

    /// Makes this the state of the node at `root`.
    pub fn save(&self, root: &Path) -> io::Result<()> {
        tree::write(&root.join(DIRECTORY).join("state"), self.to_string().as_bytes())?;
        tree::write(&root.join(CLIENTS), b"")?;
        for directory in [HOLDERS, CHANGING] {
            (0..self.gpus.len())
                .try_for_each(|gpu| tree::write(&root.join(format!("{directory}/{gpu}")), b""))?;
        }
        tree::publish(root, self)
    }
}

/// Adds a line to the journal of the node at `root`.
pub fn journal(root: &Path, line: &str) {
    let file = File::options().create(true).append(true).open(root.join(JOURNAL));
    let _ = file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
}
