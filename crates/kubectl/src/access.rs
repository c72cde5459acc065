//! Reaches a cluster with the user's credentials, and says in plain words why a request fails.

use std::fmt::{self, Debug};
use std::path::PathBuf;
use std::time::Duration;

use kube::api::ListParams;
use kube::core::{ListMeta, Request};
use kube::{Api, Client, Resource};
use output::Fatal;
use output::text::printable;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

const DEADLINE: Duration = Duration::from_secs(60);
const PAGE_SIZE: u32 = 500;

#[derive(clap::Args)]
pub struct Access {
    /// A kubeconfig file [default: $KUBECONFIG, else ~/.kube/config, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use [default: its current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

impl Access {
    /// Connects, and runs `work`. An error may have the cluster's text, so it is made safe for a terminal.
    pub(crate) fn run<T>(&self, work: impl AsyncFnOnce(Client) -> Result<T, Fatal>) -> Result<T, Fatal> {
        // The worker receives a list's next page while this thread decodes the previous page.
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let outcome = runtime.block_on(async {
            let client =
                client::connect_in_context(self.kubeconfig.as_deref(), self.context.as_deref()).await;
            work(client.map_err(|cause| {
                format!("no access to a cluster: {cause}; check --kubeconfig and --context")
            })?)
            .await
        });
        outcome.map_err(|cause| printable(&cause.to_string()).into())
    }
}

/// A failed request.
#[derive(Debug)]
pub struct Refusal {
    /// Such as `list nodes`.
    action: String,
    /// `None` if the API server did not answer in time.
    cause: Option<Box<kube::Error>>,
}

impl Refusal {
    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    fn code(&self) -> Option<u16> {
        if let kube::Error::Api(status) = self.cause.as_deref()? { Some(status.code) } else { None }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = &self.action;
        let Some(cause) = &self.cause else {
            return write!(
                f,
                "cannot {action}: the API server did not answer within {} s",
                DEADLINE.as_secs()
            );
        };
        let fix = match self.code() {
            Some(403) => return write!(f, "this account may not {action}"),
            Some(401) => "log in again",
            Some(404) => "gpu-dra needs resource.k8s.io/v1, from Kubernetes 1.34",
            Some(_) => "try again",
            None => "check --kubeconfig and --context",
        };
        write!(f, "cannot {action}: {}; {fix}", client::describe(cause))
    }
}

impl std::error::Error for Refusal {}

pub async fn ask<T>(
    action: impl Into<String>,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, Refusal> {
    let answer = tokio::time::timeout(DEADLINE, call).await.map_err(|_| None);
    let answer = answer.and_then(|answer| answer.map_err(|error| Some(error.into())));
    answer.map_err(|cause| Refusal { action: action.into(), cause })
}

pub trait Listable: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned> Listable for K {}

/// A page of a list, whose objects are not decoded yet.
#[derive(Deserialize)]
struct Page {
    #[serde(default)]
    metadata: ListMeta,
    items: Option<Vec<Box<RawValue>>>,
}

/// Lists in pages and decodes one object at a time, so that `take` can keep only what it needs.
pub async fn list<K: Listable>(
    api: &Api<K>,
    mut request: ListParams,
    mut take: impl FnMut(K),
) -> Result<(), Refusal> {
    request.limit.get_or_insert(PAGE_SIZE);
    let action = format!("list {}", K::plural(&()));
    let (client, lists) = (api.clone().into_client(), Request::new(api.resource_url()));
    let fetch = |request: &ListParams| {
        let (client, built) = (client.clone(), lists.list(request).map_err(kube::Error::BuildRequest));
        tokio::spawn(async move { client.request::<Page>(built?).await })
    };
    let mut next = Some(fetch(&request));
    while let Some(fetching) = next {
        let page =
            ask(&action, async { fetching.await.map_err(|cause| kube::Error::Service(cause.into()))? })
                .await?;
        request.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        next = request.continue_token.is_some().then(|| fetch(&request));
        for item in page.items.into_iter().flatten() {
            let object =
                serde_json::from_str(item.get()).map_err(|cause| kube::Error::SerdeError(cause).into());
            take(object.map_err(|cause| Refusal { action: action.clone(), cause: Some(cause) })?);
        }
    }
    Ok(())
}

/// What `keep` makes of each of the cluster's objects of one kind.
pub async fn gather<K: Listable, T>(
    client: &Client,
    fields: &str,
    mut keep: impl FnMut(K) -> Option<T>,
) -> Result<Vec<T>, Refusal> {
    let request =
        ListParams { field_selector: (!fields.is_empty()).then(|| fields.into()), ..Default::default() };
    let mut kept = Vec::new();
    list(&Api::all(client.clone()), request, |object| kept.extend(keep(object))).await.map(|()| kept)
}
