//! Connections, and what is declared on them.

use std::time::Duration;

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::{AMQPValue, FieldTable};
use lapin::uri::AMQPUri;
use lapin::{Channel, Connection, ConnectionProperties, ExchangeKind};

use crate::config::{self, Declare, Locator};
use crate::error::{Context, Error, Result};
use crate::text::printable;

/// For connecting, and for each answer. Under an alarm the broker stops reading, and says nothing.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
/// The broker's own 60 s would leave a dead connection unnoticed for two minutes.
const HEARTBEAT_SECONDS: u16 = 10;

pub(super) struct Dialer {
    server: Locator,
    uri: AMQPUri,
    authorities: Option<String>,
    identity: Option<[Vec<u8>; 2]>,
    declare: Declare,
}

pub(super) fn fault(error: lapin::Error) -> Error {
    match error.kind() {
        lapin::ErrorKind::ProtocolError(refusal) => Error::failed(printable(refusal.get_message().as_str())),
        _ => Error::foreign(&error),
    }
}

pub(super) async fn bounded<T>(work: impl Future<Output = lapin::Result<T>>) -> Result<T> {
    crate::pace::within(TIMEOUT, async { work.await.map_err(fault) }).await
}

pub(super) async fn look(channel: &Channel, queue: &str) -> Result<lapin::Queue> {
    bounded(channel.queue_declare(queue.into(), QueueDeclareOptions::default().passive(), Default::default()))
        .await
}

impl Dialer {
    pub fn new(config: &config::Broker) -> Result<Self> {
        let server = config.rabbitmq.clone().ok_or_else(|| Error::invalid("`rabbitmq` is missing"))?.0;
        // lapin's own error quotes the URL.
        let mut uri: AMQPUri = server
            .0
            .as_str()
            .parse()
            .map_err(|_| Error::invalid(format!("{server} has options that are not valid")))?;
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        let read = |path: &std::path::Path| std::fs::read_to_string(path).context(path.display());
        let (tls, declare) = (config.tls.as_ref(), config.declare.clone().unwrap_or_default());
        let authorities = tls.and_then(|tls| tls.ca.as_deref()).map(read).transpose()?;
        let identity = match tls.and_then(|tls| tls.cert.as_ref().zip(tls.key.as_ref())) {
            Some((cert, key)) => Some([read(cert)?.into(), read(key)?.into()]),
            None => None,
        };
        Ok(Self { server, uri, authorities, identity, declare })
    }

    pub fn is_classic(&self, queue: &str) -> bool {
        self.declare.queues.get(queue).is_some_and(|queue| queue.kind == Default::default())
    }

    /// `name` shows in the broker's list of connections.
    pub async fn connect(&self, name: &str) -> Result<Connection> {
        let identity = self.identity.clone().map(|[pem, key]| OwnedIdentity::PKCS8 { pem, key });
        let tls = OwnedTLSConfig { identity, cert_chain: self.authorities.clone() };
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        let connect = async {
            let runtime = lapin::runtime::default_runtime()?;
            let connection =
                Connection::connect_uri_with_config(self.uri.clone(), properties, tls, runtime).await?;
            if self.declare != Declare::default() {
                self.declare(&connection.create_channel().await?).await?;
            }
            Ok(connection)
        };
        bounded(connect).await.map_err(|error| error.within(&self.server))
    }

    async fn declare(&self, channel: &Channel) -> lapin::Result<()> {
        for (name, kind) in &self.declare.exchanges {
            let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
            let kind = ExchangeKind::Custom(format!("{kind:?}").to_lowercase());
            channel.exchange_declare(name.as_str().into(), kind, options, FieldTable::default()).await?;
        }
        for (name, queue) in &self.declare.queues {
            let kind = format!("{:?}", queue.kind).to_lowercase();
            let arguments = table([("x-queue-type", text(&kind))]);
            channel.queue_declare(name.as_str().into(), QueueDeclareOptions::durable(), arguments).await?;
            for (exchange, keys) in &queue.bind {
                for key in keys.iter().map(String::as_str).chain(keys.is_empty().then_some(name.as_str())) {
                    let (name, exchange) = (name.as_str().into(), exchange.as_str().into());
                    channel
                        .queue_bind(name, exchange, key.into(), Default::default(), FieldTable::default())
                        .await?;
                }
            }
        }
        Ok(())
    }
}

pub(super) fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

pub(super) fn table<const N: usize>(fields: [(&str, AMQPValue); N]) -> FieldTable {
    fields
        .into_iter()
        .map(|(name, value)| (name.into(), value))
        .collect::<std::collections::BTreeMap<_, _>>()
        .into()
}
