//! Loads and saves a node's state.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use super::state::{CHANGING, CLIENTS, DIRECTORY, Gpu, HOLDERS, JOURNAL, State};
use super::tree;

impl State {
    /// Reads the state of the node at `root`.
    pub fn load(root: &Path) -> io::Result<Self> {
        Self::parse(&fs::read_to_string(root.join(DIRECTORY).join("state"))?)
            .ok_or_else(|| io::Error::other("its state file is damaged"))
    }

    /// Changes the state under a lock, and brings `/proc`, `/sys` and `/dev` into line.
    pub fn update<T>(root: &Path, change: impl FnOnce(&mut Self) -> T) -> io::Result<T> {
        let _lock = lock(root)?;
        let mut state = Self::load(root)?;
        let result = change(&mut state);
        state.save(root)?;
        Ok(result)
    }

    /// Like [`Self::update`] for one GPU's MIG state. It leaves the other GPUs' files alone, because benchmarks count
    /// this time as the plugin's.
    pub fn update_mig<T>(root: &Path, gpu: usize, change: impl FnOnce(&mut Gpu) -> T) -> io::Result<T> {
        let _lock = lock(root)?;
        let mut state = Self::load(root)?;
        let result = change(&mut state.gpus[gpu]);
        state.write(root)?;
        tree::publish_capabilities(root, &state.gpus[gpu]).map(|()| result)
    }

    fn write(&self, root: &Path) -> io::Result<()> {
        tree::write(&root.join(DIRECTORY).join("state"), self.to_string().as_bytes())
    }

    /// Makes this the state of the node at `root`.
    pub fn save(&self, root: &Path) -> io::Result<()> {
        self.write(root)?;
        tree::write(&root.join(CLIENTS), b"")?;
        for directory in [HOLDERS, CHANGING] {
            (0..self.gpus.len())
                .try_for_each(|gpu| tree::write(&root.join(format!("{directory}/{gpu}")), b""))?;
        }
        tree::publish(root, self)
    }
}

fn lock(root: &Path) -> io::Result<File> {
    let directory = File::open(root.join(DIRECTORY))?;
    directory.lock().map(|()| directory)
}

/// Adds a line to the journal of the node at `root`.
pub fn journal(root: &Path, line: &str) {
    let file = File::options().create(true).append(true).open(root.join(JOURNAL));
    let _ = file.and_then(|mut file| file.write_all(format!("{line}\n").as_bytes()));
}
