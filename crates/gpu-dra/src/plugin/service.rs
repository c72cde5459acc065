//! What the kubelet calls.

use std::sync::Arc;

use kubelet_plugin::{ClaimRef, DeviceHealth, PreparedDevice};
use tokio::sync::watch;

use super::Metrics;
use crate::claims::{Error, Preparer};

pub struct Service {
    pub preparer: Arc<Preparer>,
    pub metrics: Arc<Metrics>,
    pub health: watch::Receiver<Vec<DeviceHealth>>,
}

impl kubelet_plugin::Driver for Service {
    type Error = Error;

    async fn prepare(&self, claim: &ClaimRef) -> Result<Vec<PreparedDevice>, Error> {
        self.metrics.prepare.measure(self.preparer.prepare(claim)).await
    }

    async fn unprepare(&self, claim: &ClaimRef) -> Result<(), Error> {
        self.metrics.unprepare.measure(self.preparer.unprepare(claim)).await
    }

    fn health(&self) -> watch::Receiver<Vec<DeviceHealth>> {
        self.health.clone()
    }
}
