//! One gRPC connection from a program, with or without TLS.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::server::Acceptor;
use tokio_rustls::rustls::{ServerConfig, crypto};
use tracing::Instrument;

use super::calls::Call;
use super::proxy::Proxy;
use crate::broker::rocketmq::wire::tls::Stream;
use crate::error::{Context, Error, Result};
use crate::gateway::Gateway;
use crate::gateway::clients::ConnectionId;
use crate::gateway::remoting::SPEAKS_TLS;
use crate::process::Peer;

const TLS_HANDSHAKE: u8 = 0x16;
/// The first byte of HTTP/2. That of a remoting frame is much lower than either.
const PREFACE: u8 = b'P';
const STRANGER_WAIT: Duration = Duration::from_secs(1);
const HANDSHAKE_WAIT: Duration = Duration::from_secs(30);
const PING_EVERY: Duration = Duration::from_secs(2);
const MAX_STREAMS: u32 = 4096;
const WINDOW_BYTES: u32 = 1 << 20;

pub(super) struct Connection {
    pub gateway: Arc<Gateway>,
    pub proxy: Proxy,
    /// Sent whenever the client's process has answered a ping.
    pub pongs: watch::Sender<()>,
}

async fn first_byte(stream: &TcpStream) -> Option<u8> {
    let mut byte = [0];
    stream.peek(&mut byte).await.is_ok_and(|count| count == 1).then_some(byte[0])
}

pub(in crate::gateway) async fn is_meant(stream: &TcpStream, peer: Peer) -> bool {
    let byte = match peer {
        Peer::Own => first_byte(stream).await,
        _ => timeout(STRANGER_WAIT, first_byte(stream)).await.unwrap_or(None),
    };
    matches!(byte, Some(TLS_HANDSHAKE | PREFACE))
}

/// The clients that use TLS by default check no certificate.
fn tls_config() -> Result<Arc<ServerConfig>> {
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).context("making a certificate")?;
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let builder = ServerConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().context("TLS")?.with_no_client_auth();
    let mut config = builder.with_single_cert(vec![made.cert.into()], key).context("TLS")?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(config.into())
}

async fn accept_tls(stream: TcpStream) -> Result<Box<dyn Stream>> {
    static CONFIG: LazyLock<Result<Arc<ServerConfig>>> = LazyLock::new(tls_config);
    let start =
        LazyConfigAcceptor::new(Acceptor::default(), stream).await.map_err(|_| Error::failed(SPEAKS_TLS))?;
    if !start.client_hello().alpn().is_some_and(|mut protocols| protocols.any(|protocol| protocol == b"h2")) {
        return Err(Error::failed(SPEAKS_TLS));
    }
    Ok(Box::new(start.into_stream(CONFIG.clone()?).await.context("TLS")?))
}

pub(in crate::gateway) async fn serve(
    gateway: &Arc<Gateway>,
    stream: TcpStream,
    peer: Peer,
    id: ConnectionId,
) -> Result<()> {
    if peer != Peer::Own {
        // Its signature covers only the date, so anyone who has seen one could use it.
        return Err(Error::failed(
            "it comes from another user, and a gRPC client must run as mqrun's user or be started by it",
        ));
    }
    stream.set_nodelay(true).context("cannot set it up")?;
    let has_tls = first_byte(&stream).await == Some(TLS_HANDSHAKE);
    let handshake = async {
        let stream = if has_tls { accept_tls(stream).await? } else { Box::new(stream) };
        let mut builder = h2::server::Builder::new();
        builder.max_concurrent_streams(MAX_STREAMS).max_header_list_size(64 << 10);
        builder.initial_window_size(WINDOW_BYTES).initial_connection_window_size(8 * WINDOW_BYTES);
        builder.handshake(stream).await.context("HTTP/2")
    };
    let mut http = crate::pace::within(HANDSHAKE_WAIT, handshake).await?;
    gateway.act(|state, now| {
        state.program.clients.connect(id);
        state.program.note_connection(now);
    });

    let proxy = Proxy::new(&gateway.broker, has_tls);
    let connection = Arc::new(Connection { gateway: gateway.clone(), proxy, pongs: watch::Sender::new(()) });
    let pings = http.ping_pong();
    let ping = async {
        if let Some(mut pings) = pings {
            while pings.ping(h2::Ping::opaque()).await.is_ok() {
                connection.pongs.send_replace(());
                tokio::time::sleep(PING_EVERY).await;
            }
        }
        std::future::pending().await
    };
    let accept = async {
        loop {
            match http.accept().await {
                Some(Ok((request, respond))) => {
                    crate::tasks::spawn(
                        Call::new(connection.clone(), request, respond).answer().in_current_span(),
                    );
                }
                Some(Err(error)) if error.is_library() => return Err(error).context("HTTP/2"),
                // That is how a program ends.
                Some(Err(_)) | None => return Ok(()),
            }
        }
    };
    tokio::select! {
        ended = accept => ended,
        never = ping => never,
    }
}
