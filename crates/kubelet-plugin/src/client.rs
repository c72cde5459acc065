//! The connection to the API server.

use std::error::Error;
use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, StreamExt};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use k8s_openapi::serde::de::DeserializeOwned;
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Config, Resource};

use crate::self_signed::SelfSignedServer;

type BoxError = Box<dyn Error + Send + Sync>;

/// Longer than a watch lasts, so it only ends one whose server vanished without a word.
const READ_TIMEOUT: Duration = Duration::from_secs(310);

/// A client for this kubeconfig, or else for `$KUBECONFIG` or the pod's service account.
///
/// It has no rate limit, and does not retry: each caller does that, within its own deadline.
pub async fn connect(kubeconfig: Option<&Path>) -> Result<Client, BoxError> {
    connect_in_context(kubeconfig, None).await
}

/// Like [`connect`], with one of the kubeconfig's contexts in place of its current one.
pub async fn connect_in_context(
    kubeconfig: Option<&Path>,
    context: Option<&str>,
) -> Result<Client, BoxError> {
    let choice = KubeConfigOptions { context: context.map(String::from), ..Default::default() };
    let mut config = match (kubeconfig, context) {
        (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &choice).await?,
        (None, Some(_)) => Config::from_kubeconfig(&choice).await?,
        (None, None) => Config::infer().await?,
    };
    // kube's own connector knows proxies, but would refuse a self-signed server.
    if config.proxy_url.is_some() && SelfSignedServer::of(&config).is_none() {
        (config.default_retry, config.read_timeout) = (false, Some(READ_TIMEOUT));
        return Ok(Client::try_from(config)?);
    }
    let connections = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(connector(&config)?);
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(connections);
    Ok(Client::new(service, config.default_namespace))
}

/// kube's own leaves Nagle's algorithm on, which holds the first request of each connection back for 40 ms.
fn connector(config: &Config) -> Result<TimeoutConnector<HttpsConnector<HttpConnector>>, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);

    let mut tls = config.rustls_client_config()?;
    if let Some(verifier) = SelfSignedServer::of(config) {
        tls.dangerous().set_certificate_verifier(Arc::new(verifier));
    }
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = config.tls_server_name.clone() {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
    }

    let mut connector = TimeoutConnector::new(https.enable_http1().wrap_connector(tcp));
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_write_timeout(config.write_timeout);
    connector.set_read_timeout(Some(READ_TIMEOUT));
    connector.set_reset_reader_on_write(config.reset_reader_on_write);
    Ok(connector)
}

/// Watches the objects that these fields select, for good, and backs off while the server fails.
///
/// A new list shows by its first `InitApply` after an error or an `InitDone`: there are no `Init` events.
pub fn watch<K>(api: Api<K>, fields: &str) -> impl Stream<Item = watcher::Result<watcher::Event<K>>> + use<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    // Each new attempt starts with `Init`, which would pass for a success and end the back-off.
    let is_news = |event: &watcher::Result<_>| std::future::ready(!matches!(event, Ok(watcher::Event::Init)));
    watcher(api, watcher::Config::default().fields(fields)).filter(is_news).default_backoff()
}
