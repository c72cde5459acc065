//! Events about the plugin's own Node and its pods, for `kubectl describe`.

use std::time::Duration;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::claims::PodRef;

const WRITE_LIMIT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(2);
const MAX_NOTE_BYTES: usize = 1024;
/// How many Events can queue while the API server is unreachable. Further Events are only logged.
const MAX_WAITING: usize = 256;

enum Item {
    /// Without a reference, the Event is about the Node.
    Event(Box<(Event, Option<ObjectReference>)>),
    Flush(oneshot::Sender<()>),
}

/// Logs each message, and writes it as an Event in the background. No method blocks, so any thread may report.
#[derive(Clone)]
pub struct Events(mpsc::Sender<Item>);

impl Events {
    /// Starts the writer on the current runtime.
    pub fn start(client: &Client, driver: &str, node: &str) -> Self {
        let recorder = Recorder::new(client.clone(), Reporter { controller: driver.into(), instance: None });
        // `kubectl describe node` expects the node's name in the UID field, as the kubelet writes it.
        let node = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Node".into()),
            name: Some(node.into()),
            uid: Some(node.into()),
            ..Default::default()
        };
        let (sender, mut items) = mpsc::channel(MAX_WAITING);
        tokio::spawn(async move {
            while let Some(item) = items.recv().await {
                match item {
                    Item::Event(item) => write(&recorder, &item.0, item.1.as_ref().unwrap_or(&node)).await,
                    Item::Flush(done) => drop(done.send(())),
                }
            }
        });
        Self(sender)
    }

    /// Reports a `Warning` Event, for a problem that needs an operator.
    pub fn warn(&self, reason: &str, message: &str) {
        tracing::warn!("{message}");
        self.send(EventType::Warning, reason, message, None);
    }

    /// Reports a `Warning` Event about a pod, in the pod's namespace. The pod's owner can read it.
    pub fn warn_pod(&self, namespace: &str, pod: &PodRef, reason: &str, message: &str) {
        tracing::info!(pod = format!("{namespace}/{}", pod.name), "{message}");
        let pod = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(namespace.into()),
            name: Some(pod.name.clone()),
            uid: Some(pod.uid.clone()),
            ..Default::default()
        };
        self.send(EventType::Warning, reason, message, Some(pod));
    }

    /// Reports a `Warning` Event about any other object.
    pub fn warn_about(&self, object: ObjectReference, reason: &str, message: &str) {
        tracing::warn!("{message}");
        self.send(EventType::Warning, reason, message, Some(object));
    }

    /// Reports a `Normal` Event.
    pub fn note(&self, reason: &str, message: &str) {
        tracing::info!("{message}");
        self.send(EventType::Normal, reason, message, None);
    }

    /// Waits up to 5 s until the queued Events are written.
    pub async fn flush(&self) {
        let (done, written) = oneshot::channel();
        if self.0.try_send(Item::Flush(done)).is_ok() {
            let _ = timeout(WRITE_LIMIT, written).await;
        }
    }

    fn send(&self, type_: EventType, reason: &str, message: &str, about: Option<ObjectReference>) {
        let note = Some(message[..message.floor_char_boundary(MAX_NOTE_BYTES)].into());
        // The recorder merges Events that differ only in their notes, so the message also goes into the action.
        let action = message.chars().take(128).filter(char::is_ascii).collect();
        let event = Event { type_, reason: reason.into(), note, action, secondary: None };
        let _ = self.0.try_send(Item::Event((event, about).into()));
    }
}

/// Retries until the API server accepts or rejects the Event.
async fn write(recorder: &Recorder, event: &Event, about: &ObjectReference) {
    loop {
        match timeout(WRITE_LIMIT, recorder.publish(event, about)).await {
            Ok(Ok(())) => return,
            Ok(Err(kube::Error::Api(status))) if status.code < 500 && status.code != 429 => {
                return tracing::debug!("cannot write an Event: {}", status.message);
            }
            _ => sleep(RETRY).await,
        }
    }
}
