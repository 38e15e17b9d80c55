//! Gives one message to the user's code and brings back its outcome. Knows no retries.

mod exec;
mod forward;
mod function;
mod http;
mod worker;

use std::pin::Pin;

use crate::config::{self, Place};
use crate::error::{Error, Result};
use crate::message::{Message, Outcome};
pub(crate) use forward::Forward;
pub(crate) use function::{Function, FunctionBody};

pub(crate) enum Attempt {
    Done(Outcome),
    /// Given up on request. The work behind it has ended, as far as that can be made so.
    Interrupted,
    /// This worker was gone before it read the message; another may take it at once.
    Missed,
    /// The handler cannot be reached, for this reason, and the message is not to blame.
    Unreachable(String),
}

/// Ends when an attempt must be given up.
type Interrupt<'a> = Pin<&'a mut (dyn Future<Output = ()> + Send + 'a)>;

pub(crate) enum Handler {
    Function(Function),
    Worker(worker::Pool),
    Exec(exec::Exec),
    Http(Box<http::Http>),
    Forward(Forward),
}

impl Handler {
    /// Starts workers, if it has any. Follow with [`Self::ready`], and always with [`Self::close`].
    pub fn new(name: &str, config: &config::Handler, concurrency: usize, place: &Place) -> Result<Self> {
        let place = place.with(&config.cwd, &config.env);
        match (&config.worker, &config.exec, &config.http) {
            (Some(words), ..) => {
                Ok(Self::Worker(worker::Pool::start(name, words, place, config, concurrency)))
            }
            (_, Some(words), _) => {
                Ok(Self::Exec(exec::Exec { name: name.into(), words: words.clone(), place }))
            }
            (.., Some(url)) => http::Http::new(url, config).map(Box::new).map(Self::Http),
            _ => Err(Error::invalid("it has no handler")),
        }
    }

    pub async fn ready(&self) -> Result<()> {
        match self {
            Self::Worker(pool) => pool.ready().await,
            _ => Ok(()),
        }
    }

    /// Whether it is worth trying a message, after [`Attempt::Unreachable`] and before the first.
    pub async fn probe(&self) -> Result<()> {
        match self {
            Self::Http(http) => http.probe().await,
            Self::Exec(exec) => exec.probe(),
            Self::Forward(forward) => forward.probe().await,
            Self::Function(_) | Self::Worker(_) => Ok(()),
        }
    }

    /// Waits until this slot's share of the handler can take a message.
    pub async fn free(&self, slot: usize) {
        if let Self::Worker(pool) = self {
            pool.free(slot).await;
        }
    }

    pub fn is_free(&self, slot: usize) -> bool {
        !matches!(self, Self::Worker(pool) if pool.inbox(slot).is_none())
    }

    pub async fn attempt(&self, slot: usize, message: &Message, interrupt: Interrupt<'_>) -> Attempt {
        match self {
            Self::Function(function) => unless(interrupt, function.call(message)).await,
            Self::Worker(pool) => pool.attempt(slot, message, interrupt).await,
            Self::Exec(exec) => exec.attempt(message, interrupt).await,
            // Boxed so that its large future does not weigh on the other kinds.
            Self::Http(http) => unless(interrupt, Box::pin(http.post(message))).await,
            Self::Forward(forward) => unless(interrupt, Box::pin(forward.send(message))).await,
        }
    }

    /// Where its attempts run.
    pub fn runtime(&self) -> tokio::runtime::Handle {
        match self {
            Self::Function(function) => function.runtime.clone(),
            _ => tokio::runtime::Handle::current(),
        }
    }

    pub async fn close(&self) -> Result<()> {
        match self {
            Self::Worker(pool) => pool.close().await?,
            Self::Http(http) => http.close(),
            _ => {}
        }
        Ok(())
    }
}

/// For work that ends by being dropped.
async fn unless(interrupt: Interrupt<'_>, work: impl Future<Output = Attempt>) -> Attempt {
    tokio::select! {
        biased;
        attempt = work => attempt,
        () = interrupt => Attempt::Interrupted,
    }
}
