//! Connections, and what is declared on them.

use std::time::Duration;

use lapin::options::{ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::types::{AMQPValue, FieldTable};
use lapin::uri::AMQPUri;
use lapin::{Channel, Connection, ConnectionProperties, ExchangeKind};

use crate::config::{self, Declare, Locator};
use crate::error::{Context, Error, Result, causes};
use crate::message::printable;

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
        _ => Error::failed(causes(&error)),
    }
}

pub(super) async fn bounded<T>(work: impl Future<Output = lapin::Result<T>>) -> Result<T> {
    let silent = |_| Error::failed(format!("no answer within {} s", TIMEOUT.as_secs()));
    tokio::time::timeout(TIMEOUT, work).await.map_err(silent)?.map_err(fault)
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

/// A queue that mqrun keeps beside a user's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Annex {
    /// Its messages go on to the queue after this long. They expire only at the head, so each delay has its own.
    Wait(String, Duration),
    Dead(String),
}

impl Annex {
    /// Rounds up, so that few queues are needed: to a tenth of a second, and from ten seconds, minutes
    /// or hours to a whole one.
    pub fn wait(queue: &str, delay: Duration) -> Self {
        let millis = delay.as_millis().max(1) as u64;
        let unit = [3_600_000, 60_000, 1000]
            .into_iter()
            .find(|unit| millis >= 10 * unit || millis.is_multiple_of(*unit));
        Self::Wait(queue.into(), Duration::from_millis(millis.next_multiple_of(unit.unwrap_or(100))))
    }

    pub fn name(&self) -> String {
        match self {
            Self::Wait(queue, delay) => format!("{queue}.wait.{}", delay.as_millis()),
            Self::Dead(queue) => format!("{queue}.dead"),
        }
    }

    /// Users keep these queues across releases, and the broker refuses to declare one with other arguments.
    pub async fn declare(&self, channel: &Channel) -> lapin::Result<lapin::Queue> {
        let quorum = ("x-queue-type", text("quorum"));
        let arguments = match self {
            // Any other way back can lose the message.
            Self::Wait(queue, delay) => table([
                quorum,
                ("x-message-ttl", AMQPValue::LongLongInt(delay.as_millis() as i64)),
                ("x-dead-letter-exchange", text("")),
                ("x-dead-letter-routing-key", text(queue)),
                ("x-dead-letter-strategy", text("at-least-once")),
                ("x-overflow", text("reject-publish")),
            ]),
            // From 4.0 a message that has been looked at 20 times would be dropped.
            Self::Dead(_) => table([quorum, ("x-delivery-limit", AMQPValue::LongInt(i32::MAX))]),
        };
        channel.queue_declare(self.name().into(), QueueDeclareOptions::durable(), arguments).await
    }
}

pub(super) fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

fn table<const N: usize>(fields: [(&str, AMQPValue); N]) -> FieldTable {
    fields
        .into_iter()
        .map(|(name, value)| (name.into(), value))
        .collect::<std::collections::BTreeMap<_, _>>()
        .into()
}
