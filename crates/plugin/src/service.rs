//! The plugin's implementation of the kubelet's DRA calls.

use std::sync::Arc;

use kubelet_plugin::{ClaimRef, DeviceHealth, PreparedDevice};
use prepare::{Error, Preparer};
use tokio::sync::watch;

use crate::metrics::Metrics;

pub struct Service {
    pub preparer: Preparer,
    pub metrics: Arc<Metrics>,
    pub health: watch::Receiver<Vec<DeviceHealth>>,
}

impl kubelet_plugin::Driver for Service {
    type Error = Error;

    async fn prepare(&self, claim: &ClaimRef) -> Result<Vec<PreparedDevice>, Error> {
        self.metrics.prepare.measure(self.preparer.prepare(claim)).await
    }

    async fn unprepare(&self, claim: &ClaimRef) -> Result<(), Error> {
        self.metrics.unprepare.measure(prepare::unprepare(&self.preparer.context, claim)).await
    }

    fn health(&self) -> watch::Receiver<Vec<DeviceHealth>> {
        self.health.clone()
    }
}
