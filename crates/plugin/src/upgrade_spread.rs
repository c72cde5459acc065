//! Spreads a fleet's slice writes after an upgrade of the NVIDIA driver, whose version is in every device.

use std::time::Duration;

use sha2::{Digest, Sha256};
use store::{PublishedDriver, StoredFile};
use tokio::time::Instant;

/// The writes spread over this time for each device of a node, so 5,000 nodes write 20,000 devices a second.
const PER_DEVICE: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(60);
pub const WAITING: &str =
    "its NVIDIA driver is new, and the nodes take turns to publish that within a minute";

pub struct UpgradeSpread {
    file: StoredFile<PublishedDriver>,
    /// The node's place among all nodes, from 0 to 1.
    turn: f64,
    published: Option<String>,
    /// Whether the last pool had GPUs of NVIDIA's driver.
    has_gpus: bool,
    due: Option<Instant>,
}

impl UpgradeSpread {
    pub fn new(file: StoredFile<PublishedDriver>, node_name: &str) -> Self {
        let published = file.read().ok().flatten().map(|driver| driver.driver_version);
        // Node names often differ only in their last digits, which a simpler hash spreads unevenly.
        let hash = Sha256::digest(node_name);
        let turn = f64::from(u16::from_be_bytes([hash[0], hash[1]])) / 65536.0;
        Self { file, turn, published, has_gpus: false, due: None }
    }

    /// Returns until when the GPUs must stay withdrawn. `version` is `None` without a usable driver.
    ///
    /// GPUs that this plugin has published already are updated at once, so no published device is ever out of date.
    pub fn wait(&mut self, version: Option<&str>, count_devices: impl FnOnce() -> usize) -> Option<Instant> {
        let had_gpus = std::mem::replace(&mut self.has_gpus, false);
        let Some(version) = version else {
            self.due = None;
            return None;
        };
        if self.published.as_ref().is_some_and(|published| published != version) && !had_gpus {
            let due = *self.due.get_or_insert_with(|| {
                let window = PER_DEVICE.saturating_mul(count_devices().try_into().unwrap_or(u32::MAX));
                let wait = window.min(LONGEST).mul_f64(self.turn);
                tracing::info!("driver {version} is new, and the nodes take turns to publish that; this one waits {wait:.1?}");
                Instant::now() + wait
            });
            if Instant::now() < due {
                return Some(due);
            }
        }
        (self.has_gpus, self.due) = (true, None);
        if self.published.replace(version.into()).is_none_or(|published| published != version) {
            // An outdated file would make each restart wait. Without a file, the next upgrade is published at once.
            let written = self.file.write(&PublishedDriver { driver_version: version.into() });
            let _ = written.or_else(|_| self.file.remove());
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(directory: &tempfile::TempDir, node: &str) -> UpgradeSpread {
        UpgradeSpread::new(StoredFile::new(directory.path().join(format!("{node}.json")), false), node)
    }

    #[tokio::test(start_paused = true)]
    async fn a_fleet_that_returns_at_once_with_a_new_driver_publishes_evenly() {
        let (directory, mut by_sixth) = (tempfile::tempdir().unwrap(), [0; 6]);
        for node in (0..600).map(|number| format!("gpu-node-{number}")) {
            assert_eq!(start(&directory, &node).wait(Some("550"), || 500), None, "a first start");
            assert_eq!(start(&directory, &node).wait(Some("550"), || 500), None, "a restart");
            let wait = start(&directory, &node)
                .wait(Some("570"), || 500)
                .map_or(Duration::ZERO, |due| due - Instant::now());
            by_sixth[usize::try_from(wait.as_secs() / 10).unwrap()] += 1;
        }
        assert!(by_sixth.iter().all(|nodes| (70..130).contains(nodes)), "{by_sixth:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_waits_once_and_only_while_its_gpus_are_withdrawn() {
        let directory = tempfile::tempdir().unwrap();
        let mut spread = start(&directory, "node-1");
        assert_eq!(
            [spread.wait(Some("550"), || 8), spread.wait(Some("560"), || 8), spread.wait(None, || 0)],
            [None; 3]
        );
        let due = spread.wait(Some("570"), || 8).unwrap();
        assert!(due - Instant::now() < 8 * PER_DEVICE);
        tokio::time::advance((due - Instant::now()) / 2).await;
        assert_eq!(spread.wait(Some("570"), || 8), Some(due));
        tokio::time::sleep_until(due).await;
        assert_eq!(
            [spread.wait(Some("570"), || 8), spread.wait(None, || 0), spread.wait(Some("570"), || 8)],
            [None; 3]
        );
    }
}
