//! What a program can ask of the supervisor that it embeds.

use std::sync::{Arc, Weak};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::operator::Operator;
use crate::error::{Context, Error, Result};
use crate::hold::{Scope, Unit};
use crate::lifecycle::Machine;
use crate::observe::{Depth, Observed};

/// Does from code what `mqrun pause`, `resume`, `reload`, `stop` and `status` do from outside.
///
/// A call waits until the supervisor has been started, and fails once that has ended.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// let mut app = mqrun::Supervisor::from_yaml("consumers: {stock: {topic: orders}}")?;
/// # app.state_dir(folder.path())?;
/// app.handler("stock", (), async |(), _message| Ok(()));
/// let handle = app.handle();
/// let running = tokio::spawn(app.run_until(std::future::pending()));
///
/// handle.pause(Some("stock"), "a migration").await?;
/// assert_eq!(handle.until_held("stock").await?.reason, "a migration");
/// handle.resume(Some("stock")).await?;
/// assert_eq!(handle.status().await?["holds"], serde_json::json!([]));
///
/// handle.stop();
/// running.await??;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Handle {
    pub(super) link: watch::Receiver<Option<Link>>,
    pub(super) stopping: CancellationToken,
}

#[derive(Clone)]
pub(super) struct Link {
    pub operator: Weak<Operator>,
    pub runtime: tokio::runtime::Handle,
}

/// Why a consumer may not run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Held {
    /// The hold's name, as in `mqrun status`: `operator`, `resource`, `nacos` and so on.
    pub cause: String,
    /// The same in words.
    pub reason: String,
}

fn ended() -> Error {
    Error::failed("the supervisor has ended")
}

impl Handle {
    /// Pauses one consumer, or everything, and ends when that has drained. The pause outlives a restart.
    pub async fn pause(&self, consumer: Option<&str>, reason: &str) -> Result<()> {
        let (name, reason) = (consumer.map(String::from), reason.to_owned());
        let paused =
            self.spawn(|operator| async move { operator.pause(name.as_deref(), Some(reason)).await });
        paused.await?.await.map_err(|_| ended())?
    }

    /// Lifts one consumer's pause, or every pause.
    pub async fn resume(&self, consumer: Option<&str>) -> Result<()> {
        let name = consumer.map(String::from);
        let resumed = self.spawn(|operator| async move { operator.resume(name.as_deref()).await });
        resumed.await?.await.map_err(|_| ended())?
    }

    /// Reads the configuration again, and replaces the workers. After an error, the old set-up goes on.
    pub async fn reload(&self) -> Result<()> {
        self.ask(|operator| async move { operator.reload().await }).await
    }

    /// Begins a stop. [`Supervisor::run`](crate::Supervisor::run) or `run_until` then gives its result.
    pub fn stop(&self) {
        self.stopping.cancel();
    }

    /// What `mqrun status --json` prints.
    pub async fn status(&self) -> Result<serde_json::Value> {
        let status = self.ask(|operator| async move { Ok(operator.status(Depth::Group).await) }).await?;
        serde_json::to_value(status).context("cannot encode the status")
    }

    /// Ends as soon as this consumer has a hold, which is when its drain begins. Long work can then end early.
    pub async fn until_held(&self, consumer: &str) -> Result<Held> {
        self.until(consumer, |machine, unit| {
            let hold = machine.holds_on(unit).next()?;
            Some(Held { cause: hold.cause.name().into(), reason: hold.reason.clone() })
        })
        .await
    }

    /// Ends as soon as this consumer has no hold.
    pub async fn until_lifted(&self, consumer: &str) -> Result<()> {
        self.until(consumer, |machine, unit| machine.holds_on(unit).next().is_none().then_some(())).await
    }

    async fn until<T: Send + 'static>(
        &self,
        consumer: &str,
        find: fn(&Machine, &Unit) -> Option<T>,
    ) -> Result<T> {
        let name = consumer.to_owned();
        self.ask(move |operator| async move {
            let Scope::One(unit) = operator.scope(Some(&name))? else { return Err(ended()) };
            let mut found = None;
            let is_found = |machine: &Machine| {
                found = find(machine, &unit);
                found.is_some()
            };
            operator.lifecycle.until(is_found).await;
            found.ok_or_else(ended)
        })
        .await
    }

    /// For work that changes nothing if it is dropped.
    async fn ask<T, Work>(&self, work: impl FnOnce(Arc<Operator>) -> Work) -> Result<T>
    where
        T: Send + 'static,
        Work: Future<Output = Result<T>> + Send + 'static,
    {
        AbortOnDropHandle::new(self.spawn(work).await?).await.map_err(|_| ended())?
    }

    async fn spawn<Work>(
        &self,
        work: impl FnOnce(Arc<Operator>) -> Work,
    ) -> Result<tokio::task::JoinHandle<Work::Output>>
    where
        Work: Future<Output: Send + 'static> + Send + 'static,
    {
        let link = self.link.clone().wait_for(Option::is_some).await.ok().and_then(|link| link.clone());
        let Link { operator, runtime } = link.ok_or_else(ended)?;
        Ok(runtime.spawn(work(operator.upgrade().ok_or_else(ended)?)))
    }
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
