//! `mqrun check --connect`. It joins no group, and takes no message.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::Mutex;

use crate::backends::Backends;
use crate::cli::say;
use crate::config::{self, File, Handler, Plan, StoreName};
use crate::error::{Error, Result};
use crate::handler::{self, Destination, Forward};
use crate::pace::within;

const PATIENCE: Duration = Duration::from_secs(20);
const AT_ONCE: usize = 16;

enum Trial<'a> {
    Consume(&'a config::Consumer),
    Store(&'a StoreName),
    Forward(&'a config::Forward),
    /// One that no consumer reads from, or one with an outbox.
    Broker(&'a str),
}

pub(super) async fn try_all(plan: &Plan, is_quiet: bool) -> Result<()> {
    let mut trials = Vec::new();
    for (name, consumer) in plan.consumers.iter().chain(&plan.entries) {
        if !consumer.topics.is_empty() {
            let what =
                format!("consumer {name}: reading {} from {}", consumer.topics.join(", "), consumer.broker);
            trials.push((what, Trial::Consume(consumer)));
        }
        for (key, store) in [("dedup", consumer.dedup_store()), ("serial_by", consumer.serial_store())] {
            trials.extend(
                store.map(|store| (format!("consumer {name}: the store of `{key}`"), Trial::Store(store))),
            );
        }
        if let Handler::Forward(forward) = &consumer.handler {
            let what = format!("consumer {name}: forwarding to {} on {}", forward.topic, forward.broker);
            trials.push((what, Trial::Forward(forward)));
        }
    }
    for (name, broker) in &plan.file.brokers {
        if broker.outbox.is_some() || !plan.consumers.values().any(|consumer| consumer.broker == *name) {
            trials.push((format!("broker {name}"), Trial::Broker(name)));
        }
    }

    let backends = Mutex::new(Backends::default());
    let run = async |(what, trial): &(String, Trial<'_>)| {
        (what.clone(), within(PATIENCE, trial.run(&plan.file, &backends)).await)
    };
    let results: Vec<(String, Result<()>)> = stream::iter(&trials).map(run).buffered(AT_ONCE).collect().await;
    backends.into_inner().close().await;
    let mut failures = Vec::new();
    for (what, result) in results {
        match result {
            Ok(()) if is_quiet => {}
            Ok(()) => say(format_args!("works: {what}"))?,
            Err(error) => failures.push(format!("{what}: {error}")),
        }
    }
    match failures.len() {
        0 => Ok(()),
        count => {
            Err(Error::failed(format!("{count} of {} trials failed\n{}", trials.len(), failures.join("\n"))))
        }
    }
}

impl Trial<'_> {
    async fn run(&self, file: &File, backends: &Mutex<Backends>) -> Result<()> {
        match self {
            Self::Consume(consumer) => {
                let broker = backends.lock().await.broker(file, &consumer.broker).await?;
                let mut admin = broker.admin((*consumer).clone());
                let rehearsed = admin.rehearse().await;
                let closed = admin.close().await;
                rehearsed.and(closed)
            }
            Self::Store(name) => {
                let store = backends.lock().await.store(file, name).await?;
                crate::dedup::probe(&*store).await
            }
            Self::Forward(forward) => {
                let sink = backends.lock().await.bare_broker(file, &forward.broker).await?;
                let destination = Destination::Fixed((*forward).clone());
                let probed = handler::Handler::probe(&Forward::new(sink.clone(), destination)).await;
                sink.close().await;
                probed
            }
            Self::Broker(name) => {
                let broker = backends.lock().await.broker(file, name).await?;
                broker.reach().await
            }
        }
    }
}
