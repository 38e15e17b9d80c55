//! RocketMQ's real proxy, for the calls of the clients that are not supervised. They keep their own signatures.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use hyper::http::request::Parts;
use hyper::http::{Request, Response};
use nix::sys::socket::setsockopt;
use nix::sys::socket::sockopt::TcpUserTimeout;
use tokio::net::TcpStream;

use super::messages::{SERVICE, TELEMETRY};
use super::wire::{self, Reader};
use crate::broker::rocketmq::wire::tls::{self, Stream};
use crate::config;
use crate::error::{Context, Error, Result};
use crate::pace::within;

const CONNECT_WAIT: Duration = Duration::from_secs(2);
const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// For the proxy's machine to take a byte. Its server closes a connection that pings, but each client has a heartbeat.
const SILENCE_MILLIS: u32 = 20_000;
const WINDOW_BYTES: u32 = 4 << 20;
pub(super) const IS_UNKNOWN: &str = "mqrun serves only push consumers by itself; for this client, give it the gRPC address of RocketMQ's proxy with --rocketmq-grpc";

/// One connection to it, made when it is first needed.
pub(super) struct Proxy {
    broker: Arc<config::RocketMq>,
    /// Whether the program's own connection has TLS.
    client_has_tls: bool,
    connection: tokio::sync::Mutex<Option<(String, SendRequest<Bytes>)>>,
}

impl Proxy {
    pub fn new(broker: &Arc<config::RocketMq>, client_has_tls: bool) -> Self {
        Self { broker: broker.clone(), client_has_tls, connection: Default::default() }
    }

    pub fn is_known(&self) -> bool {
        !self.broker.grpc_proxies.is_empty()
    }

    async fn connect_to(&self, address: &str) -> Result<SendRequest<Bytes>> {
        let stream = TcpStream::connect(address).await.context("connecting")?;
        setsockopt(&stream, TcpUserTimeout, &SILENCE_MILLIS).context("cannot set it up")?;
        let stream: Box<dyn Stream> =
            tls::secure_http2(stream, address, self.broker.tls.as_ref(), self.client_has_tls).await?;
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(WINDOW_BYTES).initial_connection_window_size(4 * WINDOW_BYTES);
        let (sender, connection) = builder.handshake(stream).await.context("HTTP/2")?;
        // Its end shows in the calls on it.
        crate::tasks::spawn(async { drop(connection.await) });
        Ok(sender)
    }

    /// Gives its address too.
    async fn sender(&self) -> Result<(String, SendRequest<Bytes>)> {
        let mut known = self.connection.lock().await;
        if let Some((address, sender)) = known.clone()
            && let Ok(sender) = sender.ready().await
        {
            return Ok((address, sender));
        }
        let mut failures = Vec::new();
        for address in &self.broker.grpc_proxies {
            match within(CONNECT_WAIT, self.connect_to(address)).await {
                Ok(sender) => return Ok(known.insert((address.clone(), sender)).clone()),
                Err(error) => failures.push(format!("the proxy at {address}: {error}")),
            }
        }
        Err(Error::failed(if failures.is_empty() { IS_UNKNOWN.into() } else { failures.join("; ") }))
    }

    async fn begin(&self, head: &Parts, path: &str) -> Result<(ResponseFuture, SendStream<Bytes>)> {
        let (address, mut sender) = self.sender().await?;
        let scheme = if self.client_has_tls || self.broker.tls.is_some() { "https" } else { "http" };
        let mut request =
            Request::post(format!("{scheme}://{address}{path}")).body(()).context("its path")?;
        *request.headers_mut() = head.headers.clone();
        sender.send_request(request, false).context("the proxy")
    }

    /// Gives the first message of the answer. The call has the signature of `head`, which covers only the date.
    pub async fn ask(&self, head: &Parts, method: &str, message: Bytes) -> Result<Bytes> {
        let ask = async {
            let (response, mut request) = self.begin(head, &format!("{SERVICE}{method}")).await?;
            // The proxy ends a telemetry stream as soon as the client has, and does not answer first.
            request.send_data(message, method != TELEMETRY).context("the proxy")?;
            let (head, body) = response.await.context("the proxy")?.into_parts();
            let why =
                head.headers.get("grpc-message").and_then(|why| why.to_str().ok()).unwrap_or("no answer");
            Reader::new(body).next().await?.ok_or_else(|| Error::failed(format!("the proxy: {why}")))
        };
        within(ANSWER_WAIT, ask).await
    }

    /// `read` is the start of the request. It fails only if nothing has been answered yet.
    pub async fn pass_on(
        &self,
        head: &Parts,
        read: Bytes,
        rest: RecvStream,
        respond: &mut SendResponse<Bytes>,
    ) -> Result<()> {
        let (response, mut request) = self.begin(head, head.uri.path()).await?;
        let up = async {
            if !read.is_empty() {
                request.send_data(read, false)?;
            }
            wire::pump(rest, request).await?;
            std::future::pending().await
        };
        let down = async {
            let (head, body) = tokio::select! {
                response = response => response?.into_parts(),
                // A receive that the client has given up must not take messages.
                reason = std::future::poll_fn(|context| respond.poll_reset(context)) => return Err(reason?.into()),
            };
            let has_ended = body.is_end_stream();
            let to_client = respond.send_response(Response::from_parts(head, ()), has_ended)?;
            if has_ended { Ok(()) } else { wire::pump(body, to_client).await }
        };
        let ended: Result<(), h2::Error> = tokio::select! {
            ended = down => ended,
            failed = up => failed,
        };
        // The client then sees a broken call, as it would alone.
        if ended.is_err() {
            respond.send_reset(h2::Reason::INTERNAL_ERROR);
        }
        Ok(())
    }
}
