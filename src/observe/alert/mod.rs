//! Tells people when something is wrong. It looks at the status from outside, so it can hold nothing up.

mod rules;
mod webhook;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::error;

use super::{Depth, Observed};
use crate::config::{self, ALERT_WAIT, Occasion};
use crate::error::Result;
use crate::pace::backoff;
use crate::problems::Problems;
use rules::AlertRules;
pub(crate) use webhook::Webhook;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Queues and outboxes cost requests, so they are looked at only once in this many times.
const DEEP_LOOKS: usize = 3;

pub(crate) struct Alerter {
    config: config::Alert,
    webhook: Webhook,
    rules: AlertRules,
    problems: Arc<Problems>,
}

impl Alerter {
    pub fn new(config: &config::Alert, problems: &Arc<Problems>) -> Result<Self> {
        let (webhook, rules) = (Webhook::new(config)?, AlertRules::new(config));
        Ok(Self { config: config.clone(), webhook, rules, problems: problems.clone() })
    }

    /// Once `ended` is cancelled, it tells what is left, briefly.
    pub async fn watch(mut self, observed: Arc<dyn Observed>, ended: CancellationToken) {
        let cut = async {
            ended.cancelled().await;
            sleep(ALERT_WAIT).await;
        };
        let subject = format!("alerting {}", self.webhook);
        let work = async {
            self.keep_telling(&subject, &*observed, &ended).await;
            self.rules.take_in(&observed.status(Depth::Counts).await, Depth::Counts, Instant::now());
            self.rules.end(&observed.status(Depth::Counts).await);
            self.tell(true).await
        };
        tokio::select! {
            () = cut => error!("{subject}: no answer in time for the last alert"),
            told = work => told.unwrap_or_else(|error| error!("{subject}: {error}")),
        }
    }

    async fn keep_telling(&mut self, subject: &str, observed: &dyn Observed, ended: &CancellationToken) {
        let wants = |occasion| self.config.on.contains(&occasion);
        let deepest = match (
            wants(Occasion::Lag),
            [Occasion::Stalled, Occasion::Outbox, Occasion::Warning].into_iter().any(wants),
        ) {
            (true, _) => Depth::Group,
            (_, true) => Depth::Own,
            _ => Depth::Counts,
        };
        let (mut next_at, mut failures) = (Instant::now(), 0);
        for look in 1.. {
            let depth = if look % DEEP_LOOKS == 0 { deepest } else { Depth::Counts };
            let looked = async {
                sleep(LOOK_EVERY).await;
                observed.status(depth).await
            };
            let Some(status) = ended.run_until_cancelled(looked).await else { return };
            self.rules.take_in(&status, depth, Instant::now());
            if self.rules.is_empty() || Instant::now() < next_at {
                continue;
            }
            match self.tell(false).await {
                Ok(()) => {
                    self.problems.clear(subject);
                    failures = 0;
                }
                Err(error) => {
                    self.problems.report(subject, error);
                    failures += 1;
                }
            }
            let every = self.config.every.0;
            next_at = Instant::now() + backoff(failures, every, every.max(Duration::from_secs(50)));
        }
    }

    /// What is not delivered stays for the next time.
    async fn tell(&mut self, is_last: bool) -> Result<()> {
        let notes = self.rules.next(self.webhook.room(), is_last);
        if notes.is_empty() {
            return Ok(());
        }
        let sent = self.webhook.send(&notes).await;
        match &sent {
            Ok(()) => self.rules.told(notes.len()),
            Err(error) if error.is_permanent() => {
                notes.iter().for_each(|note| error!("{} refused this alert: {}", self.webhook, note.text));
                self.rules.refused(notes.len());
            }
            Err(_) => {}
        }
        sent
    }
}
