//! Keeps a node's ResourceSlices as the driver wants them.

mod changes;
mod layout;
mod limits;
mod shares;
mod writer;

use std::convert::Infallible;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use kube::Client;
use kube::api::ListParams;
pub use layout::{Partitionable, Pool};
pub use shares::is_placeholder;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use self::writer::Writer;

const SYNC_LIMIT: Duration = Duration::from_secs(30);
/// Also bounds the writes if another writer disagrees.
const PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const VERSION_INTERVAL: Duration = Duration::from_secs(300);

/// Publishes one pool, named as its node. Run only one for each driver and node.
///
/// A starting kubelet wipes its node's slices, so they are watched and restored. At rest it only watches,
/// and asks the server's version now and then if the slices depend on that.
pub struct Publisher {
    writer: Writer,
    published: watch::Sender<Option<Pool>>,
}

impl Publisher {
    /// A publisher for this driver on this node.
    pub fn new(client: &Client, driver: &str, node: &str) -> Self {
        Self { writer: Writer::new(client, driver, node), published: watch::Sender::new(None) }
    }

    /// Has it raise an Event where the cluster lacks a feature that the pool needs.
    #[must_use]
    pub fn reporting_to(mut self, events: crate::Events) -> Self {
        self.writer.events = Some(events);
        self
    }

    /// Whether the API server has any device of this driver and node, from whichever instance.
    pub async fn has_devices(&self) -> Result<bool, String> {
        let (slices, own) = (self.writer.slices(), ListParams::default().fields(&self.writer.selector()));
        let listed = timeout(SYNC_LIMIT, slices.list(&own)).await.map_err(|_| "no answer in time")?;
        let slices = listed.map_err(|error| crate::describe(&error))?.items;
        Ok(slices.iter().any(|slice| slice.spec.devices.iter().flatten().next().is_some()))
    }

    /// The pool that the API server is known to have. `None` while that is in doubt.
    pub fn published(&self) -> watch::Receiver<Option<Pool>> {
        self.published.subscribe()
    }

    /// Follows `pool` for good. While that is `None`, the stored slices stay as they are.
    pub async fn run(mut self, mut pool: watch::Receiver<Option<Pool>>) -> Infallible {
        let mut events = std::pin::pin!(crate::client::watch(self.writer.slices(), &self.writer.selector()));
        let mut pause = PAUSE;
        loop {
            // Events only say when to look. What counts is a fresh list, which is never behind our writes.
            while let Some(event) = events.next().now_or_never() {
                event.iter().filter(|event| event.is_err()).for_each(|_| self.writer.doubt());
            }
            let wanted = pool.borrow_and_update().clone();
            if let Some(wanted) = wanted
                && let Err(cause) = self.publish(wanted).await
            {
                tracing::warn!("cannot publish ResourceSlices, trying again in {pause:?}: {cause}");
                self.writer.doubt();
                sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
                continue;
            }
            pause = PAUSE;
            sleep(pause).await;
            let depends_on_version = self.writer.depends_on_version();
            tokio::select! {
                Ok(()) = pool.changed() => {}
                () = self.upgrade(), if depends_on_version => {}
                event = events.next() => if let Some(Err(error)) = event {
                    tracing::debug!("the watch on ResourceSlices starts again: {error}");
                    self.writer.doubt();
                }
            }
        }
    }

    /// Returns when the control plane has another version.
    async fn upgrade(&mut self) {
        loop {
            sleep(VERSION_INTERVAL).await;
            if timeout(SYNC_LIMIT, self.writer.doubt_if_upgraded()).await == Ok(true) {
                return;
            }
        }
    }

    async fn publish(&mut self, pool: Pool) -> Result<(), String> {
        let outcome = timeout(SYNC_LIMIT, self.writer.sync(&pool)).await;
        let outcome = outcome.unwrap_or_else(|_| Err(format!("no answer within {SYNC_LIMIT:?}")));
        self.published.send_replace(outcome.is_ok().then_some(pool));
        outcome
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

        assert!(timeout(3 * VERSION_INTERVAL, publisher.upgrade()).await.is_err());
        minor.store(35, Ordering::Relaxed);
        assert!(timeout(2 * VERSION_INTERVAL, publisher.upgrade()).await.is_ok());
    }
}
