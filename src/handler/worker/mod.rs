//! A pool of long-lived worker processes. One that dies or hangs is replaced, with backoff.

mod protocol;
mod session;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tracing::{error, warn};

use super::{Attempt, Interrupt};
use crate::config::{self, CommandLine, HumanDuration, Place};
use crate::error::{Context, Error, Result};
use crate::message::Message;
use crate::pace::backoff;
use crate::sync::lock;
use protocol::Work;
use session::{Job, Session};

pub(crate) struct Pool {
    workers: Vec<watch::Receiver<State>>,
    tasks: Mutex<Vec<JoinHandle<Result<()>>>>,
    closing: CancellationToken,
    changed: Arc<Notify>,
    is_batched: bool,
}

enum State {
    Starting,
    Up(Arc<Inbox>),
    /// It was ready, and is being replaced.
    Died(Error),
    /// The last one in its place did not become ready.
    Failing(Error),
}

pub(super) struct Inbox {
    jobs: mpsc::UnboundedSender<Job>,
    hung: CancellationToken,
}

impl State {
    fn inbox(&self) -> Option<&Arc<Inbox>> {
        match self {
            Self::Up(inbox) if !inbox.hung.is_cancelled() && !inbox.jobs.is_closed() => Some(inbox),
            _ => None,
        }
    }
}

impl Pool {
    pub fn start(name: &str, config: &config::Worker, place: &Place, is_batched: bool) -> Self {
        let (closing, changed) = (CancellationToken::new(), Arc::<Notify>::default());
        let place = place.with(&config.command.cwd, &config.command.env);
        let start = |number: usize| {
            let (state, watcher) = watch::channel(State::Starting);
            let task = WorkerTask {
                name: format!("{name}/{number}"),
                words: config.command.words.clone(),
                place: place.clone(),
                start_timeout: config.start_timeout,
                stop_timeout: config.stop_timeout,
                changed: changed.clone(),
                state,
                closing: closing.clone(),
            };
            (watcher, tokio::spawn(task.run()))
        };
        let (workers, tasks): (_, Vec<_>) = (1..=config.processes).map(start).unzip();
        Self { workers, tasks: tasks.into(), closing, changed, is_batched }
    }

    /// Fails as soon as one worker fails to start.
    pub(super) async fn ready(&self) -> Result<()> {
        let one = async |mut worker: watch::Receiver<State>| match &*worker
            .wait_for(|state| !matches!(state, State::Starting))
            .await
            .context("a worker")?
        {
            State::Died(error) | State::Failing(error) => Err(error.clone().within("a worker did not start")),
            _ => Ok(()),
        };
        try_join_all(self.workers.iter().cloned().map(one)).await.map(drop)
    }

    /// For each worker, whether it can take a message.
    pub fn states(&self) -> impl Iterator<Item = bool> {
        self.workers.iter().map(|worker| worker.borrow().inbox().is_some())
    }

    /// Some if no worker can start.
    pub fn outage(&self) -> Option<Error> {
        let failure = |worker: &watch::Receiver<State>| match &*worker.borrow() {
            State::Failing(error) => Some(error.clone().within("no worker can start")),
            _ => None,
        };
        self.workers.iter().map(failure).collect::<Option<Vec<_>>>()?.pop()
    }

    pub(super) async fn changed(&self) {
        self.changed.notified().await;
    }

    pub(super) async fn attempt(
        &self,
        worker: usize,
        messages: &[Message],
        interrupt: Interrupt<'_>,
    ) -> Attempt {
        let Some(inbox) = self.workers[worker].borrow().inbox().cloned() else { return Attempt::Missed };
        let work =
            if self.is_batched { Work::Batch(messages.into()) } else { Work::One(messages[0].clone()) };
        let (reply, mut answer) = oneshot::channel();
        // A job that is refused or dropped closes `answer`.
        drop(inbox.jobs.send(Job { work, reply }));
        tokio::select! {
            biased;
            attempt = &mut answer => return attempt.unwrap_or(Attempt::Missed),
            () = interrupt => inbox.hung.cancel(),
        }
        match answer.await {
            Ok(Attempt::Crashed { .. }) => Attempt::Interrupted,
            Ok(attempt) => attempt,
            Err(_) => Attempt::Missed,
        }
    }

    pub(super) async fn close(&self) -> Result<()> {
        self.closing.cancel();
        let tasks = std::mem::take(&mut *lock(&self.tasks));
        join_all(tasks).await.into_iter().try_for_each(|ended| ended.context("a worker's task")?)
    }
}

/// Keeps one place in the pool filled.
struct WorkerTask {
    name: String,
    words: CommandLine,
    place: Place,
    start_timeout: HumanDuration,
    stop_timeout: HumanDuration,
    state: watch::Sender<State>,
    changed: Arc<Notify>,
    closing: CancellationToken,
}

impl WorkerTask {
    /// A worker that lived this long, or answered a message, starts the backoff anew.
    const HEALTHY: Duration = Duration::from_secs(10);

    async fn run(self) -> Result<()> {
        let mut failures = 0;
        loop {
            let why = match Session::spawn(&self.name, &self.words, &self.place) {
                Err(error) => {
                    self.set(State::Failing(error.clone()));
                    error
                }
                Ok(mut session) => {
                    let born = Instant::now();
                    let Some(why) = self.closing.run_until_cancelled(self.live(&mut session)).await else {
                        return self
                            .close(session)
                            .await
                            .map_err(|error| error.within(format_args!("worker {}", self.name)));
                    };
                    let was_up = matches!(*self.state.borrow(), State::Up(_));
                    self.set(if was_up { State::Died(why.clone()) } else { State::Failing(why.clone()) });
                    match session.kill(&why).await {
                        Ok(answered) if answered || (was_up && born.elapsed() > Self::HEALTHY) => {
                            failures = 0
                        }
                        Ok(_) => {}
                        Err(error) => error!(child = self.name, "{error}"),
                    }
                    why
                }
            };
            let wait = backoff(failures, Duration::from_millis(100), Duration::from_secs(10));
            failures += 1;

            if self.closing.run_until_cancelled(tokio::time::sleep(wait)).await.is_none() {
                return Ok(());
            }
            warn!(child = self.name, "replacing the worker after {}: {why}", HumanDuration(wait));
        }
    }

    fn set(&self, state: State) {
        self.state.send_replace(state);
        self.changed.notify_one();
    }

    /// Returns why the worker is of no more use.
    async fn live(&self, session: &mut Session) -> Error {
        if let Err(error) = session.ready(self.start_timeout).await {
            return error;
        }
        let (jobs, mut queue) = mpsc::unbounded_channel();
        let inbox = Arc::new(Inbox { jobs, hung: CancellationToken::new() });
        self.set(State::Up(inbox.clone()));
        session.serve(&mut queue, &inbox.hung).await
    }

    async fn close(&self, session: Session) -> Result<()> {
        if matches!(*self.state.borrow(), State::Up(_)) {
            return session.close(self.stop_timeout).await;
        }
        // It is not reading its input yet, and has no work to lose.
        session.kill(&Error::failed("mqrun is stopping")).await.map(drop)
    }
}
