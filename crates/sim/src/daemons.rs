//! The daemons that keep the GPUs of a production node open.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use rustix::fs::{Mode, OFlags};

use crate::model::state::HOLDERS;
use crate::{Error, Node};

/// A program that has GPUs open without running anything on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Daemon {
    /// nvidia-persistenced, which has each GPU open while the GPU is in persistence mode
    Persistenced,
    /// DCGM's host engine, which has every GPU open
    Dcgm,
}

impl Daemon {
    /// Its name in `/proc`, where the kernel keeps 15 bytes.
    pub fn process_name(self) -> &'static str {
        match self {
            Self::Persistenced => "nvidia-persiste",
            Self::Dcgm => "nv-hostengine",
        }
    }
}

/// A daemon's open GPUs. Dropping it closes them.
pub struct OpenGpus {
    node: Node,
    daemon: Daemon,
    /// By minor: the lock that the simulated driver sees, and the device node that `/proc` shows.
    files: BTreeMap<u32, [File; 2]>,
}

impl Node {
    /// Makes this process a daemon, which must then call [`OpenGpus::update`] regularly.
    pub fn start_daemon(&self, daemon: Daemon) -> Result<OpenGpus, Error> {
        if daemon == Daemon::Persistenced {
            self.update(|state| state.gpus.iter_mut().for_each(|gpu| gpu.persistence = true))?;
        }
        Ok(OpenGpus { node: self.clone(), daemon, files: BTreeMap::new() })
    }
}

impl OpenGpus {
    /// Opens and closes GPUs as the daemon would now, and returns the minors of the open ones.
    pub fn update(&mut self) -> Result<Vec<u32>, Error> {
        for (index, gpu) in self.node.state()?.gpus.iter().enumerate() {
            if !gpu.is_listed() {
                continue;
            }
            if self.daemon == Daemon::Persistenced && !gpu.persistence {
                self.files.remove(&gpu.minor);
            } else if !self.files.contains_key(&gpu.minor) {
                self.files.insert(gpu.minor, self.node.io(self.open(index, gpu.minor))?);
            }
        }
        Ok(self.files.keys().copied().collect())
    }

    fn open(&self, index: usize, minor: u32) -> io::Result<[File; 2]> {
        let lock = File::open(self.node.root().join(format!("{HOLDERS}/{index}")))?;
        lock.lock_shared()?;
        // No kernel driver is behind the node, so only `O_PATH` can open it.
        let path = self.node.root().join(format!("dev/nvidia{minor}"));
        Ok([lock, rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into()])
    }
}
