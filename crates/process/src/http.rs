//! Opens TCP ports, and serves Prometheus metrics on them.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::registry::Registry;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::supervisor::{self, Fatal};

/// Any pod can reach these ports, and must not be able to use up the process's descriptors.
const MAX_CONNECTIONS: usize = 16;
const CONNECTION_LIMIT: Duration = Duration::from_secs(15);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// An address and a port. Without an address, all interfaces are used.
pub type Endpoint = (Option<IpAddr>, u16);

/// The metrics' text, or a refusal.
pub type Scrape = Result<String, (StatusCode, String)>;

/// Without an address, listens on both IPv6 and IPv4, or only on IPv4 if the kernel has no IPv6.
pub async fn listen(what: &str, (address, port): Endpoint) -> Result<TcpListener, Fatal> {
    let any = vec![IpAddr::V6(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let addresses: Vec<_> =
        address.map_or(any, |one| vec![one]).into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
    let listener = TcpListener::bind(&addresses[..])
        .await
        .map_err(|cause| format!("cannot listen on port {port}: {cause}"))?;
    tracing::info!(port = listener.local_addr()?.port(), "serving {what}");
    Ok(listener)
}

/// Handles each connection in the background, for a limited time.
pub fn accept<F: Future + Send + 'static>(
    listener: TcpListener,
    handle: impl Fn(TcpStream) -> F + Send + 'static,
) {
    supervisor::spawn("a metrics endpoint", async move {
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let handled = tokio::time::timeout(CONNECTION_LIMIT, handle(stream));
            supervisor::spawn("a scrape", async move {
                let _ = handled.await;
                drop(slot);
            });
        }
    });
}

/// Answers one request for `path`.
pub async fn answer<F: Future<Output = Scrape>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    path: &str,
    scrape: impl Fn(Request<Incoming>) -> F,
) {
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let scraped = (request.uri().path() == path).then(|| scrape(request));
        async {
            let mut response = Response::new(Full::<Bytes>::default());
            match if let Some(scraped) = scraped {
                scraped.await
            } else {
                Err((StatusCode::NOT_FOUND, String::new()))
            } {
                Ok(text) => {
                    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
                    *response.body_mut() = text.into();
                }
                Err((status, reason)) => {
                    (*response.status_mut(), *response.body_mut()) = (status, reason.into())
                }
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    let _ = http.keep_alive(false).serve_connection(TokioIo::new(stream), service).await;
}

/// Serves metrics that anyone may read. `register` runs at each scrape.
pub async fn serve_metrics(
    endpoint: Endpoint,
    path: &str,
    register: impl Fn(&mut Registry) + Send + Sync + 'static,
) -> Result<(), Fatal> {
    let shared = Arc::new((path.to_owned(), register));
    accept(listen("metrics", endpoint).await?, move |stream| {
        let shared = shared.clone();
        async move { answer(stream, &shared.0, |_| std::future::ready(Ok(metrics_text(&shared.1)))).await }
    });
    Ok(())
}

/// The text of the metrics that `register` adds, with the prefix that the Go driver's have.
pub fn metrics_text(register: impl FnOnce(&mut Registry)) -> String {
    let (mut registry, mut text) = (Registry::with_prefix("nvidia_dra"), String::new());
    register(&mut registry);
    // Writing to a string can't fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}
