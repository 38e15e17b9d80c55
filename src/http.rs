//! HTTP clients for handlers, probes, Nacos and alerts.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::Duration;

use hyper::body::{Body, Bytes};

use crate::config::Url;
use crate::error::{Context, Result};

pub(crate) const MAX_ANSWER_BYTES: usize = 1 << 20;
/// Below the 2 s after which gunicorn closes an idle connection. Node.js and others wait 5 s.
pub(crate) const IDLE_LIFE: Duration = Duration::from_secs(1);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// It follows no redirect.
pub(crate) fn builder(url: &Url) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_LIFE);
    // Spares loading the system's certificates, which a small image lacks.
    if url.0.scheme() == "http" { builder.tls_certs_only([]) } else { builder }
}

/// For services next door, so it uses no proxy.
pub(crate) fn client(url: &Url) -> Result<reqwest::Client> {
    builder(url).no_proxy().build().context("cannot set up HTTP")
}

pub(crate) async fn connect(address: &str) -> Result<()> {
    dial(address).await.map(drop)
}

pub(crate) async fn dial(address: &str) -> Result<tokio::net::TcpStream> {
    let doing = format!("cannot connect to {address}");
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, tokio::net::TcpStream::connect(address)).await;
    connected.context(&doing)?.context(&doing)
}

/// Stops reading once the body is longer than `most`.
pub(crate) async fn read<B: Body<Data = Bytes> + Unpin>(
    mut body: B,
    most: usize,
) -> Result<Vec<u8>, B::Error> {
    let mut all = Vec::new();
    while all.len() <= most
        && let Some(frame) = poll_fn(|task| Pin::new(&mut body).poll_frame(task)).await
    {
        all.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    Ok(all)
}

/// Its errors do not hold the URL, which may be a secret.
pub(crate) async fn exchange(
    request: reqwest::RequestBuilder,
) -> reqwest::Result<(reqwest::StatusCode, String)> {
    let exchange = async {
        let response = request.send().await?;
        // Enough for a list of thousands of instances.
        let (status, body) = (response.status(), read(reqwest::Body::from(response), 16 * MAX_ANSWER_BYTES));
        Ok((status, String::from_utf8_lossy(&body.await?).into()))
    };
    exchange.await.map_err(reqwest::Error::without_url)
}
