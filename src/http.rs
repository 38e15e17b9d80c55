//! HTTP clients for handlers, probes, Nacos and alerts.

use std::time::Duration;

use crate::config::Url;
use crate::error::{Context, Result};

pub(crate) const MAX_ANSWER_BYTES: usize = 1 << 20;
/// Below the 5 s after which Node.js and others close an idle connection.
pub(crate) const IDLE_LIFE: Duration = Duration::from_secs(4);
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
pub(crate) async fn body(response: &mut reqwest::Response, most: usize) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() <= most
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Its errors do not hold the URL, which may be a secret.
pub(crate) async fn exchange(
    request: reqwest::RequestBuilder,
) -> reqwest::Result<(reqwest::StatusCode, String)> {
    let exchange = async {
        let mut response = request.send().await?;
        // Enough for a list of thousands of instances.
        let text = String::from_utf8_lossy(&body(&mut response, 16 * MAX_ANSWER_BYTES).await?).into();
        Ok((response.status(), text))
    };
    exchange.await.map_err(reqwest::Error::without_url)
}
