//! The loop that keeps the stored slices equal to the pools.

use std::convert::Infallible;
use std::time::Duration;

use backon::BackoffBuilder;
use futures::{FutureExt, StreamExt};
use kube::Client;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::error::PublishError;
use super::pool::{Pool, Pools};
use super::writer::{Progress, SliceWriter};
use crate::backoff;
use crate::events::Events;
use crate::request::{RequestError, Step};

const PASS_LIMIT: Duration = Duration::from_secs(30);
/// The pause after each pass. It limits the rate of writes if another writer keeps undoing them.
const PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const VERSION_INTERVAL: Duration = Duration::from_secs(300);

/// Keeps a driver's ResourceSlices equal to `P`, which is one [`Pool`] or any number of [`Pools`].
///
/// A publisher deletes the driver's other slices on its node, or the other cluster-wide slices. So for each driver,
/// run at most one publisher on each node and one for the cluster.
///
/// The slices are watched and restored, because a starting kubelet deletes its node's slices. An idle publisher
/// writes nothing. If the slices depend on the API server's version, it reads that version every five minutes.
pub struct Publisher<P = Pool> {
    writer: SliceWriter,
    /// Converts `P`, given the node's name.
    to_pools: fn(P, &str) -> Pools,
    published: watch::Sender<Option<P>>,
}

#[derive(Debug, thiserror::Error)]
enum PassError {
    #[error("no answer within {PASS_LIMIT:?}")]
    Timeout,
    #[error(transparent)]
    Failed(#[from] PublishError),
}

impl Publisher<Pool> {
    /// A publisher for one node-local pool, which is named after its node.
    pub fn new(client: &Client, driver: &str, node: &str) -> Self {
        Self::with_writer(SliceWriter::for_node(client, driver, node), |pool, node| {
            [(node.into(), pool)].into()
        })
    }
}

impl Publisher<Pools> {
    /// A publisher for any number of pools that are local to one node.
    pub fn for_node(client: &Client, driver: &str, node: &str) -> Self {
        Self::with_writer(SliceWriter::for_node(client, driver, node), |pools, _| pools)
    }

    /// A publisher for any number of cluster-wide pools, each with its own [node selector](Pool::with_node_selector).
    pub fn for_cluster(client: &Client, driver: &str) -> Self {
        Self::with_writer(SliceWriter::for_cluster(client, driver), |pools, _| pools)
    }
}

impl<P: Clone> Publisher<P> {
    fn with_writer(writer: SliceWriter, to_pools: fn(P, &str) -> Pools) -> Self {
        Self { writer, to_pools, published: watch::Sender::new(None) }
    }

    /// Reports an Event, and not only a log line, if the cluster lacks a feature that a pool needs.
    #[must_use]
    pub fn reporting_to(mut self, events: Events) -> Self {
        self.writer.events = Some(events);
        self
    }

    /// Whether any of this publisher's stored slices has a device, even one that another instance wrote.
    pub async fn has_devices(&self) -> Result<bool, RequestError> {
        let listed = timeout(PASS_LIMIT, self.writer.list()).await;
        let slices = listed.unwrap_or(Err(RequestError::Timeout { step: Step::ListSlices }))?;
        Ok(slices.iter().any(|slice| slice.spec.devices.iter().flatten().next().is_some()))
    }

    /// What the last pass published. `None` before the first pass and after a failed one.
    pub fn published(&self) -> watch::Receiver<Option<P>> {
        self.published.subscribe()
    }

    /// Publishes each value of `wanted` until the future is dropped. Failures are logged and retried.
    /// While the value is `None`, the stored slices stay as they are.
    pub async fn run(mut self, mut wanted: watch::Receiver<Option<P>>) -> Infallible {
        let mut events = std::pin::pin!(client::watch(self.writer.api(), &self.writer.field_selector()));
        let retries = backoff::doubling(PAUSE, LONGEST_PAUSE);
        let mut pauses = retries.build();
        loop {
            // Watch events only trigger a pass. The pass lists the slices itself, so it sees its own earlier writes.
            while let Some(event) = events.next().now_or_never() {
                if let Some(Err(_)) = event {
                    self.writer.invalidate_features();
                }
            }
            let latest = wanted.borrow_and_update().clone();
            if let Some(latest) = latest
                && let Err(cause) = self.publish(latest).await
            {
                let pause = pauses.next().unwrap_or(LONGEST_PAUSE);
                tracing::warn!("cannot publish ResourceSlices, trying again in {pause:?}: {cause}");
                self.writer.invalidate_features();
                sleep(pause).await;
                continue;
            }
            pauses = retries.build();
            sleep(PAUSE).await;
            let depends_on_version = self.writer.depends_on_version();
            tokio::select! {
                Ok(()) = wanted.changed() => {}
                () = self.wait_for_upgrade(), if depends_on_version => {}
                event = events.next() => if let Some(Err(error)) = event {
                    tracing::debug!("the watch on ResourceSlices starts again: {error}");
                    self.writer.invalidate_features();
                }
            }
        }
    }

    /// Polls the version, because upgrading a control plane with several replicas may interrupt no watch.
    async fn wait_for_upgrade(&mut self) {
        loop {
            sleep(VERSION_INTERVAL).await;
            if timeout(PASS_LIMIT, self.writer.version_has_changed()).await == Ok(true) {
                return self.writer.invalidate_features();
            }
        }
    }

    async fn publish(&mut self, wanted: P) -> Result<(), PassError> {
        let node = self.writer.node().unwrap_or_default().to_owned();
        let pools = (self.to_pools)(wanted.clone(), &node);
        let log = |progress: Progress<'_>| {
            if let Progress::Published { pool, slices } = progress {
                tracing::info!(pool = (pool != node).then_some(pool), slices, "published");
            }
        };
        let pass = async {
            let stored = self.writer.list().await?;
            self.writer.apply(stored, &pools, log).await
        };
        let outcome = timeout(PASS_LIMIT, pass).await;
        self.published.send_replace(matches!(outcome, Ok(Ok(()))).then_some(wanted));
        Ok(outcome.map_err(|_| PassError::Timeout)??)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    use k8s_openapi::api::resource::v1::Device;
    use serde_json::json;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_upgrade_that_interrupts_no_watch_is_noticed() {
        let minor = Arc::new(AtomicU32::new(34));
        let servers = minor.clone();
        let server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let body = match request.uri().path() {
                "/version" => json!({"major": "1", "minor": servers.load(Ordering::Relaxed).to_string()}),
                _ => json!({"metadata": {}, "items": [], "spec": {}}),
            };
            std::future::ready(Ok::<_, Infallible>(http::Response::new(kube::client::Body::from(
                body.to_string().into_bytes(),
            ))))
        });
        let mut publisher = Publisher::new(&Client::new(server, "default"), "d.example", "node");
        let shared =
            Device { name: "a".into(), allow_multiple_allocations: Some(true), ..Default::default() };
        let _ = publisher.publish(Pool::new(vec![shared])).await;
        assert!(publisher.writer.depends_on_version());

        assert!(timeout(3 * VERSION_INTERVAL, publisher.wait_for_upgrade()).await.is_err());
        minor.store(35, Ordering::Relaxed);
        assert!(timeout(2 * VERSION_INTERVAL, publisher.wait_for_upgrade()).await.is_ok());
    }
}
