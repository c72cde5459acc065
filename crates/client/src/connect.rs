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
use kube::config::{InferConfigError, KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Config, Resource};
use rustls::pki_types::InvalidDnsNameError;

use crate::self_signed::SelfSignedServer;

type BoxError = Box<dyn Error + Send + Sync>;

/// Longer than any watch, so this timeout only ends connections whose server vanished without closing them.
const READ_TIMEOUT: Duration = Duration::from_secs(310);

/// No client could be built. Nothing has been sent yet, so a retry can't help until the configuration changes.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// The kubeconfig could not be read, or lacks the context.
    #[error(transparent)]
    ReadKubeconfig(#[from] KubeconfigError),
    /// No kubeconfig was named, and neither a default kubeconfig nor a service account was found.
    #[error(transparent)]
    InferConfig(#[from] InferConfigError),
    /// The configuration's certificates, credentials or proxy are unusable.
    #[error(transparent)]
    BuildClient(#[from] kube::Error),
    /// The configuration's `tls-server-name` is not a valid name.
    #[error(transparent)]
    ParseServerName(#[from] InvalidDnsNameError),
}

/// A client for this kubeconfig, or else for `$KUBECONFIG` or the pod's service account.
///
/// The client has no rate limit and does not retry, so that each caller can retry within its own deadline.
///
/// With a kubeconfig, the client uses its `proxy-url` or `$HTTPS_PROXY`. If the server's certificate is its own CA, the
/// client connects directly instead, and a warning goes to standard error. A service account's client has no proxy.
pub async fn connect(kubeconfig: Option<&Path>) -> Result<Client, ConnectError> {
    connect_in_context(kubeconfig, None).await
}

/// Like [`connect`], with one of the kubeconfig's contexts in place of its current one.
pub async fn connect_in_context(
    kubeconfig: Option<&Path>,
    context: Option<&str>,
) -> Result<Client, ConnectError> {
    let choice = KubeConfigOptions { context: context.map(String::from), ..Default::default() };
    let mut config = match (kubeconfig, context) {
        (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &choice).await?,
        (None, Some(_)) => Config::from_kubeconfig(&choice).await?,
        (None, None) => Config::infer().await?,
    };
    // kube's own connector supports proxies, but would reject a self-signed server.
    if config.proxy_url.is_some() {
        if SelfSignedServer::of(&config).is_none() {
            (config.default_retry, config.read_timeout) = (false, Some(READ_TIMEOUT));
            return Ok(Client::try_from(config)?);
        }
        // The commands for people have no logger. The proxy's URL is left out, because it may have a password.
        eprintln!("warning: the proxy is not used, because the API server's certificate is its own CA");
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

/// Replaces kube's connector, which leaves Nagle's algorithm on and so delays each connection's first request by 40 ms.
fn connector(config: &Config) -> Result<TimeoutConnector<HttpsConnector<HttpConnector>>, ConnectError> {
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

/// Watches the objects that match a field selector. The stream never ends, and backs off after errors.
///
/// The stream has no `Init` events. A new list starts with the first `InitApply` after an error or an `InitDone`.
pub fn watch<K>(api: Api<K>, fields: &str) -> impl Stream<Item = watcher::Result<watcher::Event<K>>> + use<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    // Each attempt starts with `Init`, which the back-off would count as a success and reset itself.
    let is_not_init =
        |event: &watcher::Result<_>| std::future::ready(!matches!(event, Ok(watcher::Event::Init)));
    watcher(api, watcher::Config::default().fields(fields)).filter(is_not_init).default_backoff()
}
