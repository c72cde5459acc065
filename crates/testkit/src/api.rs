//! A stand-in for the API server: objects by path, with lists, watches and optimistic concurrency.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::protobuf;
use crate::runtime::RUNTIME;

const SLICES: &str = "/apis/resource.k8s.io/v1/resourceslices";

type Chunk = Result<Frame<Bytes>, Infallible>;
type Body = StreamBody<UnboundedReceiverStream<Chunk>>;

/// How the server treats requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Availability {
    /// It answers.
    #[default]
    Up,
    /// It closes each connection.
    Down,
    /// It keeps requests waiting until it is up again.
    Stalled,
    /// It says 404 to everything, as one does that is not yet serving an API.
    Starting,
}

#[derive(Default)]
struct State {
    objects: BTreeMap<String, Value>,
    /// Every change: its collection, and the watch event.
    history: Vec<(String, Value)>,
    watches: Vec<(String, mpsc::UnboundedSender<Chunk>)>,
    requests: Vec<String>,
    watched: Vec<String>,
    availability: Availability,
    status_availability: Availability,
    broken_path: (String, StatusCode),
    admit: Option<fn(&mut Value)>,
    /// The minor and the patch.
    version: (u32, u32),
}

/// Listens on the loopback address until the process ends.
#[derive(Clone)]
pub struct ApiServer {
    state: Arc<Mutex<State>>,
    port: u16,
}

impl ApiServer {
    /// An empty server of version 1.34.
    pub fn start() -> Self {
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let server = Self {
            state: Arc::new(Mutex::new(State { version: (34, 0), ..State::default() })),
            port: listener.local_addr().unwrap().port(),
        };
        let handle = server.clone();
        RUNTIME.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                let server = server.clone();
                let service = hyper::service::service_fn(move |request| server.clone().serve(request));
                let stream = hyper_util::rt::TokioIo::new(stream);
                tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(stream, service));
            }
        });
        handle
    }

    /// A kubeconfig for this server.
    pub fn kubeconfig(&self) -> Value {
        json!({
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": format!("http://127.0.0.1:{}", self.port)}}],
            "users": [{"name": "test", "user": {}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        })
    }

    /// Creates or replaces an object, as another client would.
    pub fn put(&self, collection: &str, object: Value) {
        self.state().store(collection, object);
    }

    /// The object at a path.
    pub fn get(&self, path: &str) -> Option<Value> {
        self.state().objects.get(path).cloned()
    }

    /// Deletes the object at a path.
    pub fn delete(&self, path: &str) {
        self.state().remove(path);
    }

    /// The path and query of every watch so far.
    pub fn watched(&self) -> Vec<String> {
        self.state().watched.clone()
    }

    /// All ResourceSlices, by name.
    pub fn slices(&self) -> Vec<Value> {
        self.state().list(SLICES)
    }

    /// Creates or replaces a ResourceSlice.
    pub fn put_slice(&self, slice: Value) {
        self.put(SLICES, slice);
    }

    /// Deletes all ResourceSlices, as a starting kubelet does.
    pub fn wipe_slices(&self) {
        self.slices().iter().for_each(|slice| self.delete(&path_of(SLICES, slice)));
    }

    /// Each request so far, such as `GET /api/v1/nodes/a`.
    pub fn requests(&self) -> Vec<String> {
        self.state().requests.clone()
    }

    /// How many of them were writes.
    pub fn writes(&self) -> usize {
        self.requests().iter().filter(|request| !request.starts_with("GET")).count()
    }

    /// Takes the server down or brings it back.
    pub fn set(&self, availability: Availability) {
        let mut state = self.state();
        state.availability = availability;
        state.watches.retain(|_| availability != Availability::Down);
    }

    /// The same, only for requests to a `status`.
    pub fn set_for_status(&self, availability: Availability) {
        self.state().status_availability = availability;
    }

    /// Fails every request for this path, as an admission webhook can for one object.
    pub fn break_path(&self, path: &str, code: u16) {
        self.state().broken_path = (path.into(), StatusCode::from_u16(code).unwrap());
    }

    /// Forgets the requests and changes so far, which a long run would otherwise pile up.
    pub fn forget_history(&self) {
        let mut state = self.state();
        state.requests.clear();
        state.history.iter_mut().rev().skip(100).for_each(|change| *change = Default::default());
    }

    /// Alters each object that is written, as a server does whose feature gate is off.
    pub fn admit_with(&self, admit: fn(&mut Value)) {
        self.state().admit = Some(admit);
    }

    /// Makes it claim another version of Kubernetes 1.
    pub fn upgrade_to(&self, minor: u32, patch: u32) {
        self.state().version = (minor, patch);
    }

    /// The notes of all Events.
    pub fn events(&self) -> Vec<String> {
        let events = self.state().list("/apis/events.k8s.io/v1/events");
        events.iter().filter_map(|event| event["note"].as_str().map(String::from)).collect()
    }

    /// The reason and the note of each Event about the object with this name.
    pub fn events_about(&self, name: &str) -> Vec<String> {
        let events = self.state().list("/apis/events.k8s.io/v1/events");
        let own = events.iter().filter(|event| event["regarding"]["name"] == name);
        own.map(|event| format!("{}: {}", event["reason"].as_str().unwrap(), event["note"].as_str().unwrap()))
            .collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    async fn serve(self, request: Request<Incoming>) -> io::Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let body = protobuf::decode(&body).or_else(|| serde_json::from_slice(&body).ok());
        let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
        self.state().requests.push(format!("{} {path}", head.method));
        if query.contains("watch=true") {
            self.state().watched.push(head.uri.to_string());
        }
        while self.state().availability_of(path) == Availability::Stalled {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let mut state = self.state();
        if state.availability_of(path) == Availability::Down {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }

        let (chunks, stream) = mpsc::unbounded_channel();
        let mut response = Response::new(StreamBody::new(UnboundedReceiverStream::new(stream)));
        if query.contains("watch=true") {
            let since = query.split('&').find_map(|pair| pair.strip_prefix("resourceVersion=")?.parse().ok());
            let missed =
                state.history.iter().skip(since.unwrap_or(0)).filter(|(collection, _)| collection == path);
            missed.for_each(|(_, event)| send(&chunks, event));
            state.watches.push((path.into(), chunks));
            return Ok(response);
        }
        let answer = state.answer(&head.method, path, query, body.unwrap_or_default()).unwrap_or_else(|code| {
            *response.status_mut() = code;
            let reason = code.canonical_reason().unwrap().replace(' ', "");
            let details = json!({"name": path.trim_end_matches("/status").rsplit('/').next().filter(|_| state.availability_of(path) == Availability::Up)});
            json!({"kind": "Status", "status": "Failure", "code": code.as_u16(), "reason": reason, "message": path, "details": details})
        });
        if head.headers.get("accept").is_some_and(|kind| kind.as_bytes().ends_with(b"protobuf")) {
            let _ = chunks.send(Ok(Frame::data(protobuf::encode(&answer).into())));
        } else {
            send(&chunks, &answer);
        }
        Ok(response)
    }
}

impl State {
    fn availability_of(&self, path: &str) -> Availability {
        let is_own = path.ends_with("/status") && self.availability == Availability::Up;
        if is_own { self.status_availability } else { self.availability }
    }

    fn answer(
        &mut self,
        method: &Method,
        path: &str,
        query: &str,
        mut body: Value,
    ) -> Result<Value, StatusCode> {
        self.admit.inspect(|admit| admit(&mut body));
        let stored = self.objects.get(path).cloned().ok_or(StatusCode::NOT_FOUND);
        let version = |object: &Value| object["metadata"]["resourceVersion"].clone();
        match *method {
            _ if self.availability_of(path) == Availability::Starting => Err(StatusCode::NOT_FOUND),
            _ if path == self.broken_path.0 => Err(self.broken_path.1),
            Method::GET if path == "/version" => {
                let (minor, patch) = self.version;
                Ok(
                    json!({"major": "1", "minor": format!("{minor}+"), "gitVersion": format!("v1.{minor}.{patch}-eks-1")}),
                )
            }
            Method::GET
                if ["/resourceslices", "/resourceclaims", "/nodes", "/configmaps"]
                    .iter()
                    .any(|kind| path.ends_with(kind)) =>
            {
                Ok(
                    json!({"metadata": {"resourceVersion": self.history.len().to_string()}, "items": self.list(path)}),
                )
            }
            Method::GET => stored,
            Method::POST if query.contains("dryRun=All") => Ok(body),
            Method::POST if self.objects.contains_key(&path_of(path, &body)) => Err(StatusCode::CONFLICT),
            Method::POST => Ok(self.store(path, body)),
            Method::PUT if let Some(path) = path.strip_suffix("/status") => {
                let mut claim = self.objects.get(path).cloned().ok_or(StatusCode::NOT_FOUND)?;
                if version(&claim) != version(&body) {
                    return Err(StatusCode::CONFLICT);
                }
                claim["status"]["devices"] = body["status"]["devices"].take();
                Ok(self.store(path.rsplit_once('/').unwrap().0, claim))
            }
            Method::PUT if version(&stored.clone()?) != version(&body) => Err(StatusCode::CONFLICT),
            Method::PUT => Ok(self.store(path.rsplit_once('/').unwrap().0, body)),
            Method::PATCH if path.contains("/nodes/") => {
                let mut node = self
                    .objects
                    .get(path.trim_end_matches("/status"))
                    .cloned()
                    .ok_or(StatusCode::NOT_FOUND)?;
                patch_node(&mut node, body, query.contains("force=true"));
                Ok(self.store("/api/v1/nodes", node))
            }
            Method::DELETE => self.remove(path).ok_or(StatusCode::NOT_FOUND),
            _ => Err(StatusCode::METHOD_NOT_ALLOWED),
        }
    }

    /// The objects of a kind, in all namespaces.
    fn list(&self, collection: &str) -> Vec<Value> {
        let kind = collection.rsplit('/').next();
        self.objects
            .iter()
            .filter(|(path, _)| path.rsplit('/').nth(1) == kind)
            .map(|(_, object)| object.clone())
            .collect()
    }

    fn store(&mut self, collection: &str, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = (self.history.len() + 1).to_string().into();
        let before = self.objects.insert(path_of(collection, &object), object.clone());
        self.announce(collection, if before.is_some() { "MODIFIED" } else { "ADDED" }, &object);
        object
    }

    fn remove(&mut self, path: &str) -> Option<Value> {
        let mut object = self.objects.remove(path)?;
        object["metadata"]["resourceVersion"] = (self.history.len() + 1).to_string().into();
        self.announce(path.rsplit_once('/')?.0, "DELETED", &object);
        Some(object)
    }

    fn announce(&mut self, collection: &str, kind: &str, object: &Value) {
        let event = json!({"type": kind, "object": object});
        self.watches
            .iter()
            .filter(|(watched, _)| watched == collection)
            .for_each(|(_, chunks)| send(chunks, &event));
        self.history.push((collection.into(), event));
    }
}

/// A server-side apply sets all labels, as if they had no other manager. Other patches merge labels, annotations and
/// conditions.
fn patch_node(node: &mut Value, mut patch: Value, is_apply: bool) {
    if is_apply {
        node["metadata"]["labels"] = json!({});
    }
    for field in ["labels", "annotations"] {
        for (key, value) in patch["metadata"][field].as_object().into_iter().flatten() {
            node["metadata"][field][key] = value.clone();
            node["metadata"][field].as_object_mut().unwrap().retain(|_, value| !value.is_null());
        }
    }
    if let Some(mut conditions) = patch["status"]["conditions"].take().as_array().cloned() {
        let kept = node["status"]["conditions"].as_array().into_iter().flatten();
        conditions.extend(Vec::from_iter(
            kept.filter(|old| conditions.iter().all(|new| new["type"] != old["type"])).cloned(),
        ));
        node["status"]["conditions"] = conditions.into();
    }
}

fn path_of(collection: &str, object: &Value) -> String {
    format!("{collection}/{}", object["metadata"]["name"].as_str().unwrap())
}

fn send(chunks: &mpsc::UnboundedSender<Chunk>, value: &Value) {
    let _ = chunks.send(Ok(Frame::data(format!("{value}\n").into())));
}
