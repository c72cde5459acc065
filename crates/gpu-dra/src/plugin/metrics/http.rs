//! The metrics' HTTP endpoint.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::Sources;

/// Any pod can reach this port, and must not be able to use up the plugin's descriptors.
const MAX_CONNECTIONS: usize = 16;
const CONNECTION_LIMIT: Duration = Duration::from_secs(15);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(listener: TcpListener, path: String, sources: Sources) {
    let (slots, path) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), Arc::<str>::from(path));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (path, sources) = (path.clone(), sources.clone());
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            answer((request.uri().path() == &*path).then(|| sources.clone()))
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            let _ = tokio::time::timeout(CONNECTION_LIMIT, connection).await;
            drop(slot);
        });
    }
}

async fn answer(sources: Option<Sources>) -> Result<Response<Full<Bytes>>, Infallible> {
    let text = match sources {
        Some(sources) => tokio::task::spawn_blocking(move || sources.scrape())
            .await
            .or(Err(StatusCode::INTERNAL_SERVER_ERROR)),
        None => Err(StatusCode::NOT_FOUND),
    };
    let mut response = Response::new(Full::default());
    match text {
        Ok(text) => {
            response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
            *response.body_mut() = text.into();
        }
        Err(status) => *response.status_mut() = status,
    }
    Ok(response)
}
