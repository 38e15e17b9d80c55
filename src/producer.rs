//! Sends messages to one of a file's brokers.

use std::path::Path;
use std::sync::Arc;

use crate::backends::Backends;
use crate::broker::{Broker, Patience, Sent};
use crate::config::{File, Loader};
use crate::error::Result;
use crate::message::Outgoing;

/// Sends messages to a broker. Clones share its connections.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let file = folder.path().join("orders.yaml");
/// # std::fs::write(&file, "consumers: {stock: {topic: orders}}")?;
/// use mqrun::{Outgoing, Producer};
///
/// let producer = Producer::from_file(file, None).await?;
/// producer.send(Outgoing::new("orders", "two teas").tag("paid").key("o-1")).await?;
///
/// let refusal = producer.send(Outgoing::new("no such name", "")).await.unwrap_err();
/// assert!(refusal.is_permanent());
/// producer.close().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Producer {
    broker: Arc<dyn Broker>,
    backends: Backends,
}

impl Producer {
    /// Opens the file's broker of this name, or its default one, on the current tokio runtime.
    ///
    /// Beside a supervisor, [`Supervisor::producer`](crate::Supervisor::producer) also shares its state folder.
    pub async fn from_file(path: impl AsRef<Path>, broker: Option<&str>) -> Result<Self> {
        Self::open_apart(&Loader::new(path.as_ref(), None).load_brokers()?, broker).await
    }

    /// For a process other than the file's instance, whose state folder may be another.
    pub(crate) async fn open_apart(file: &File, broker: Option<&str>) -> Result<Self> {
        if file.sends_locally(&file.choose_broker(broker)?) {
            crate::whereabouts::check_state_dir(file)?;
        }
        Self::open(file, broker).await
    }

    pub(crate) async fn open(file: &File, broker: Option<&str>) -> Result<Self> {
        let mut backends = Backends::default();
        Ok(Self { broker: backends.broker(file, &file.choose_broker(broker)?).await?, backends })
    }

    /// Succeeds once the broker, or else its outbox, has confirmed the message. After an error it may
    /// or may not be stored.
    pub async fn send(&self, message: Outgoing) -> Result<()> {
        self.send_all(&[message]).await
    }

    /// Like [`send`](Self::send) for many, and much faster. Messages with one key keep their order.
    pub async fn send_all(&self, messages: &[Outgoing]) -> Result<()> {
        messages.iter().try_for_each(|message| self.broker.check(message))?;
        Sent::all(&self.broker.send(messages, Patience::Brief).await)
    }

    /// Closes the connections. Its clones must not be used afterwards.
    pub async fn close(self) {
        self.backends.close().await;
    }
}

impl std::fmt::Debug for Producer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Producer").finish_non_exhaustive()
    }
}
