//! An in-memory API server for ResourceSlices, with field selectors and optimistic concurrency.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use http::{Method, Request, Response};
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::client::Body;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

#[derive(Clone, Default)]
pub struct ApiServer(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    slices: BTreeMap<String, ResourceSlice>,
    writes: usize,
}

impl ApiServer {
    /// Its watches never send an event, so a publisher acts only when its pools change.
    pub fn client(&self) -> Client {
        let server = self.clone();
        let serve = move |request: Request<Body>| {
            let server = server.clone();
            async move {
                let (head, body) = request.into_parts();
                let query = head.uri.query().unwrap_or_default();
                if query.contains("watch=true") {
                    std::future::pending::<()>().await;
                }
                let body = body.collect_bytes().await.unwrap();
                let (code, answer) =
                    server.0.lock().unwrap().answer(&head.method, head.uri.path(), query, &body);
                let response =
                    Response::builder().status(code).body(Body::from(answer.to_string().into_bytes()));
                Ok::<_, Infallible>(response.unwrap())
            }
        };
        Client::new(tower::service_fn(serve), "default")
    }

    /// The stored slices, in the order of their names.
    pub fn slices(&self) -> Vec<ResourceSlice> {
        self.0.lock().unwrap().slices.values().cloned().collect()
    }

    /// Each slice as `name pool@generation`.
    pub fn summary(&self) -> Vec<String> {
        let line =
            |s: &ResourceSlice| format!("{} {}@{}", s.name_any(), s.spec.pool.name, s.spec.pool.generation);
        self.slices().iter().map(line).collect()
    }

    pub fn writes(&self) -> usize {
        self.0.lock().unwrap().writes
    }
}

impl State {
    fn answer(&mut self, method: &Method, path: &str, query: &str, body: &[u8]) -> (u16, Value) {
        let name = path.rsplit('/').next().unwrap();
        self.writes += usize::from(method != Method::GET);
        match *method {
            Method::GET if name == "resourceslices" => {
                let is_selected = |slice: &&ResourceSlice| {
                    let (driver, node) =
                        (&slice.spec.driver, slice.spec.node_name.as_deref().unwrap_or_default());
                    let selector = format!("fieldSelector=spec.driver%3D{driver}%2Cspec.nodeName%3D{node}");
                    query.split('&').any(|parameter| parameter == selector)
                };
                let items = Vec::from_iter(self.slices.values().filter(is_selected));
                (200, json!({"metadata": {"resourceVersion": "1"}, "items": items}))
            }
            Method::GET => (200, json!({"metadata": {"name": name, "uid": "node-uid"}})),
            Method::DELETE => (200, json!(self.slices.remove(name).unwrap())),
            _ => {
                let mut slice: ResourceSlice = serde_json::from_slice(body).unwrap();
                if self.slices.get(&slice.name_any()).and_then(|s| s.resource_version())
                    != slice.resource_version()
                {
                    return (409, json!({"status": "Failure", "code": 409, "message": "conflict"}));
                }
                slice.metadata.resource_version = Some(self.writes.to_string());
                self.slices.insert(slice.name_any(), slice.clone());
                (200, json!(slice))
            }
        }
    }
}
