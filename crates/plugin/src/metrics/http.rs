//! The metrics' HTTP and HTTPS endpoints.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::header::AUTHORIZATION;
use hyper::{Request, StatusCode};
use process::Fatal;
use process::http::{self, Scrape, listen};
use tokio::net::{TcpListener, TcpStream};

use super::access::Reviewer;
use super::labels::Audience;
use super::state::Sources;
use super::tls::Certificate;
use crate::settings::MetricsSettings;

/// Starts the endpoints that the settings ask for.
pub async fn serve(settings: &MetricsSettings, client: &kube::Client, sources: Sources) -> Result<(), Fatal> {
    let endpoint = |tls| Endpoint {
        path: settings.path.clone(),
        sources: sources.clone(),
        is_open: settings.shows_tenants_to_anyone,
        tls,
    };
    if let Some(address) = settings.http {
        endpoint(None).serve(listen("metrics", address).await?);
    }
    if let Some(address) = settings.https {
        let node_name = &sources.context.node_name;
        let certificate = Certificate::new(settings.tls_directory.as_deref(), node_name)?;
        let endpoint = endpoint(Some((certificate, Reviewer::new(client, node_name))));
        endpoint.serve(listen("metrics over TLS", address).await?);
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
    fn serve(self, listener: TcpListener) {
        let endpoint = Arc::new(self);
        http::accept(listener, move |stream| endpoint.clone().accept(stream));
    }

    async fn accept(self: Arc<Self>, stream: TcpStream) -> Option<()> {
        let scrape = |request| self.scrape(request);
        match &self.tls {
            None => http::answer(stream, &self.path, scrape).await,
            Some((certificate, _)) => {
                let acceptor = certificate.acceptor().inspect_err(|cause| tracing::warn!("{cause}")).ok()?;
                http::answer(acceptor.accept(stream).await.ok()?, &self.path, scrape).await;
            }
        }
        Some(())
    }

    async fn scrape(&self, request: Request<Incoming>) -> Scrape {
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
