//! Faults of the simulated `nvidia-imex`, and what it has done.

use std::fs;

use crate::model::imex::{CRASH, HANG, HISTORY, START_DELAY};
use crate::{Error, Node};

impl Node {
    /// Makes the running daemon die without a word to its peers, as after SIGKILL.
    pub fn crash_imex(&self) -> Result<(), Error> {
        self.io(fs::write(self.root().join(CRASH), ""))
    }

    /// Makes the running daemon stop answering `nvidia-imex-ctl`.
    pub fn hang_imex(&self) -> Result<(), Error> {
        self.io(fs::write(self.root().join(HANG), ""))
    }

    /// Makes each later daemon take this long to start.
    pub fn delay_imex(&self, milliseconds: u32) -> Result<(), Error> {
        self.io(fs::write(self.root().join(START_DELAY), milliseconds.to_string()))
    }

    /// How often a daemon has had this in its history: `start`, `stop`, `signal` or `dropped-signal`.
    pub fn count_imex(&self, what: &str) -> usize {
        fs::read_to_string(self.root().join(HISTORY))
            .unwrap_or_default()
            .lines()
            .filter(|line| *line == what)
            .count()
    }
}
