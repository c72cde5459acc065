//! What the planner, the reset and the fault tracker share.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use k8s_openapi::jiff::Timestamp;
use model::repair::{Moment, RepairSettings};
use node::NodeSnapshot;
use prepare::Context;
use tokio::sync::watch;

use super::plan::Plan;
use crate::metrics::Metrics;

/// How each GPU's last reset or restore by this process has ended, by UUID.
pub type Resets = BTreeMap<String, FinishedReset>;

#[derive(Clone, Copy)]
pub struct FinishedReset {
    /// When `nvidia-smi` returned, if the GPU then passed its checks.
    pub succeeded: Option<Instant>,
    /// When the GPU had its partitions and settings back. `None` if that has failed.
    pub restored: Option<Instant>,
}

pub struct Repairer {
    pub(super) context: Arc<Context>,
    pub(super) settings: RepairSettings,
    pub(super) metrics: Arc<Metrics>,
    pub(super) plan: watch::Sender<Plan>,
    pub(super) resets: watch::Sender<Resets>,
    /// Whether a reset is under way, so that DCGM must stay paused.
    pub(super) is_resetting: AtomicBool,
    /// When each GPU's latest fault began, even if it has been cleared since.
    pub(super) fault_times: Mutex<BTreeMap<String, i64>>,
}

impl Repairer {
    pub fn new(context: Arc<Context>, settings: RepairSettings, metrics: Arc<Metrics>) -> Self {
        let (plan, resets, is_resetting, fault_times) = Default::default();
        Self { context, settings, metrics, plan, resets, is_resetting, fault_times }
    }

    pub fn resets(&self) -> watch::Receiver<Resets> {
        self.resets.subscribe()
    }

    pub(super) fn last_reset(&self, gpu: &str) -> Option<FinishedReset> {
        self.resets.borrow().get(gpu).copied()
    }
}

pub fn now(node: &NodeSnapshot) -> Moment {
    Moment { at: Timestamp::now().as_second(), boot_id: node.boot_id.clone() }
}
