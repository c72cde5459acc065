//! What a daemon and its servers print. Only the last few lines are kept.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, PipeReader, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::threads;

const KEPT_LINES: usize = 5;
const MAX_LINE_BYTES: u64 = 300;
/// The prefixes of routine lines, which every command and every start print.
const ROUTINE: [&str; 9] = [
    "Accepting connection",
    "NEW UI",
    "UI closed",
    "Cmd:",
    "Startup",
    "Starting ",
    "To connect CUDA",
    "Connecting to control",
    "Removed Shm file",
];

pub(super) struct Transcript(Arc<Mutex<RecentLines>>);

#[derive(Default)]
struct RecentLines {
    lines: VecDeque<String>,
    has_ready_server: bool,
}

impl Transcript {
    /// Reads the output on a thread until every writer has exited, so that no writer blocks.
    pub(super) fn follow(output: PipeReader) -> io::Result<Self> {
        let recent = Arc::<Mutex<RecentLines>>::default();
        let (writer, span) = (Self(recent.clone()), tracing::Span::current());
        threads::spawn(move || {
            let (_span, mut output, mut line) = (span.entered(), BufReader::new(output), Vec::new());
            while matches!(output.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line), Ok(1..)) {
                writer.recent().add(&String::from_utf8_lossy(&std::mem::take(&mut line)));
            }
        })?;
        Ok(Self(recent))
    }

    pub(super) fn has_ready_server(&self) -> bool {
        self.recent().has_ready_server
    }

    pub(super) fn last_lines(&self) -> String {
        self.recent().lines.make_contiguous().join("; ")
    }

    fn recent(&self) -> MutexGuard<'_, RecentLines> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl RecentLines {
    /// Takes a line such as `[2025-01-31 12:00:00.000 Control 77] NEW SERVER 78: Ready`.
    fn add(&mut self, line: &str) {
        let stamped = line.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        let message = stamped.map_or(line, |(_, message)| message).trim();
        let is_value = message.chars().all(|c| c.is_ascii_digit() || ".GM".contains(c));
        if is_value || ROUTINE.iter().any(|start| message.starts_with(start)) {
            return;
        }
        tracing::debug!("{message}");
        self.has_ready_server |= message.starts_with("NEW SERVER") && message.ends_with("Ready");
        if self.lines.len() == KEPT_LINES {
            self.lines.pop_front();
        }
        self.lines.push_back(message.into());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn routine_lines_never_push_out_an_error(before in prop::collection::vec("\\[?.{0,9}\\]?.{0,9}", 0..12), probes in 0..9usize) {
            let mut recent = RecentLines::default();
            before.iter().for_each(|line| recent.add(line));
            recent.add("[2025-01-31 12:00:00.000 Other 78] Failed to start : no device\n");
            for line in ["NEW UI", "Cmd:get_server_list", "78", "UI closed"].repeat(probes) {
                recent.add(&format!("[2025-01-31 12:00:00.000 Control 77] {line}\n"));
            }
            prop_assert!(recent.lines.len() <= KEPT_LINES);
            prop_assert_eq!(recent.lines.back().unwrap(), "Failed to start : no device");
        }
    }
}
