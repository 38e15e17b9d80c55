//! /metrics, /healthz, /readyz and /startupz. Nothing here changes anything.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore};
use tracing::{debug, info, warn};

use super::{Depth, Observed, metrics};
use crate::error::{Context, Result};

const CONNECTIONS: usize = 256;
const CONNECTION_LIFE: Duration = Duration::from_secs(10);
/// So that no rate of scrapes becomes a load on the broker.
const FRESH_FOR: Duration = Duration::from_secs(1);

pub(crate) struct Server(TcpListener);

struct Pages {
    observed: Arc<dyn Observed>,
    scraped: Mutex<Option<(Instant, String)>>,
}

impl Server {
    pub async fn bind(address: &str) -> Result<Self> {
        let listener = TcpListener::bind(address)
            .await
            .context(format_args!("metrics.listen: cannot listen on {address}"))?;
        info!("metrics are at http://{address}/metrics");
        Ok(Self(listener))
    }

    pub async fn serve(self, observed: Arc<dyn Observed>) {
        let (pages, permits) =
            (Arc::new(Pages { observed, scraped: Mutex::default() }), Arc::new(Semaphore::new(CONNECTIONS)));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let stream = match self.0.accept().await {
                Ok((stream, _)) => TokioIo::new(stream),
                Err(error) => {
                    warn!("the metrics port cannot accept: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    continue;
                }
            };
            let pages = pages.clone();
            crate::tasks::spawn(async move {
                let service = hyper::service::service_fn(|request| pages.answer(request));
                let served = hyper::server::conn::http1::Builder::new()
                    .keep_alive(false)
                    .serve_connection(stream, service);
                if let Ok(Err(error)) = tokio::time::timeout(CONNECTION_LIFE, served).await {
                    debug!("a request to the metrics port failed: {error}");
                }
                drop(permit);
            });
        }
    }
}

impl Pages {
    async fn answer(&self, request: Request<hyper::body::Incoming>) -> Result<Response<String>, Infallible> {
        let (status, text) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, "read-only\n".into())
            }
            "/healthz" => (StatusCode::OK, "ok\n".into()),
            "/readyz" => self.readiness().await,
            "/startupz" => match self.observed.gate().await {
                Ok(()) => (StatusCode::OK, "ready\n".into()),
                Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
            },
            "/metrics" => self.scrape().await,
            _ => (StatusCode::NOT_FOUND, "there are /metrics, /healthz, /readyz and /startupz\n".into()),
        };
        let mut response = Response::new(text);
        *response.status_mut() = status;
        let kind = hyper::header::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
        response.headers_mut().insert(hyper::header::CONTENT_TYPE, kind);
        Ok(response)
    }

    async fn readiness(&self) -> (StatusCode, String) {
        let status = self.observed.status(Depth::Counts).await;
        match status.holds.first() {
            None if let Some(one) = status.consumers.iter().find(|one| one.lacks_topic) => (
                StatusCode::SERVICE_UNAVAILABLE,
                format!("consumer {} has not found {}\n", one.name, one.topic),
            ),
            None if status.awaits_listeners => (StatusCode::SERVICE_UNAVAILABLE, "starting\n".into()),
            None if status.mq_run == 1 => (StatusCode::OK, "ready\n".into()),
            None => (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", status.phase.name())),
            Some(hold) => {
                (StatusCode::SERVICE_UNAVAILABLE, format!("holding {} ({})\n", hold.on, hold.cause.name()))
            }
        }
    }

    async fn scrape(&self) -> (StatusCode, String) {
        let mut scraped = self.scraped.lock().await;
        if let Some((_, text)) = scraped.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return (StatusCode::OK, text.clone());
        }
        match metrics::render(self.observed.status(Depth::Group).await) {
            Ok(text) => (StatusCode::OK, scraped.insert((Instant::now(), text)).1.clone()),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        }
    }
}
