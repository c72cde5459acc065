//! The metrics' HTTP and HTTPS endpoints.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use process::{Fatal, supervisor};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use super::access::Reviewer;
use super::labels::Audience;
use super::state::Sources;
use super::tls::Certificate;
use crate::listen::listen;
use crate::settings::MetricsSettings;

/// Any pod can reach this port, and must not be able to use up the plugin's descriptors.
const MAX_CONNECTIONS: usize = 16;
const CONNECTION_LIMIT: Duration = Duration::from_secs(15);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Starts the endpoints that the settings ask for.
pub async fn serve(settings: &MetricsSettings, client: &kube::Client, sources: Sources) -> Result<(), Fatal> {
    let endpoint = |tls| Endpoint {
        path: settings.path.clone(),
        sources: sources.clone(),
        is_open: settings.shows_tenants_to_anyone,
        tls,
    };
    if let Some((address, port)) = settings.http {
        supervisor::spawn(
            "the metrics endpoint",
            endpoint(None).serve(listen("metrics", address, port).await?),
        );
    }
    if let Some((address, port)) = settings.https {
        let node_name = &sources.context.node_name;
        let certificate = Certificate::new(settings.tls_directory.as_deref(), node_name)?;
        let endpoint = endpoint(Some((certificate, Reviewer::new(client, node_name))));
        supervisor::spawn(
            "the TLS endpoint",
            endpoint.serve(listen("metrics over TLS", address, port).await?),
        );
    }
    Ok(())
}

struct Endpoint {
    path: String,
    sources: Sources,
    /// Whether a caller without a token sees the tenants' names too.
    is_open: bool,
    /// Tokens are accepted only over TLS.
    tls: Option<(Certificate, Reviewer)>,
}

impl Endpoint {
    async fn serve(self, listener: TcpListener) {
        let (slots, endpoint) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), Arc::new(self));
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let endpoint = endpoint.clone();
            supervisor::spawn("a scrape", async move {
                let _ = tokio::time::timeout(CONNECTION_LIMIT, endpoint.accept(stream)).await;
                drop(slot);
            });
        }
    }

    async fn accept(&self, stream: TcpStream) -> Option<()> {
        let Some((certificate, _)) = &self.tls else { return self.serve_http(stream).await };
        let acceptor = certificate.acceptor().inspect_err(|cause| tracing::warn!("{cause}")).ok()?;
        self.serve_http(acceptor.accept(stream).await.ok()?).await
    }

    async fn serve_http(&self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Option<()> {
        let service = hyper::service::service_fn(|request| self.answer(request));
        let mut http = hyper::server::conn::http1::Builder::new();
        http.keep_alive(false).serve_connection(TokioIo::new(stream), service).await.ok()
    }

    async fn answer(&self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
        let mut response = Response::new(Full::default());
        match self.scrape(&request).await {
            Ok(text) => {
                response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
                *response.body_mut() = text.into();
            }
            Err((status, reason)) => (*response.status_mut(), *response.body_mut()) = (status, reason.into()),
        }
        Ok(response)
    }

    async fn scrape(&self, request: &Request<Incoming>) -> Result<String, (StatusCode, String)> {
        if request.uri().path() != self.path {
            return Err((StatusCode::NOT_FOUND, String::new()));
        }
        let audience = match (&self.tls, request.headers().get(AUTHORIZATION)) {
            _ if self.is_open => Audience::Operator,
            (Some((_, reviewer)), Some(header)) => {
                reviewer.check(header.to_str().unwrap_or_default()).await.map(|()| Audience::Operator)?
            }
            _ => Audience::Anyone,
        };
        let sources = self.sources.clone();
        let scraped = tokio::task::spawn_blocking(move || sources.scrape(audience)).await;
        scraped.or(Err((StatusCode::INTERNAL_SERVER_ERROR, String::new())))
    }
}
