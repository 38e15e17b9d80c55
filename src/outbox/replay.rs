//! Sends what waits in the table, by one instance at a time.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Outbox;
use super::table::Pick;
use crate::broker::{Patience, Sent};
use crate::config::SETTLE_WAIT;
use crate::dedup::{Claims, key};
use crate::error::{Error, Result};
use crate::identity::Identity;
use crate::lifecycle::{Lifecycle, Machine};
use crate::message::Outgoing;
use crate::pace::backoff;
use crate::text::printable;

const LOOK_EVERY: Duration = Duration::from_millis(100);
const AFTER_FAULT: Duration = Duration::from_secs(1);

const LONGEST_WAIT: Duration = Duration::from_secs(60);
const SUBJECT: &str = "replaying";

#[derive(Default)]
struct Progress {
    /// Confirmed, and still in the table. Nothing more is sent until they are removed.
    confirmed: Vec<i64>,
    /// Set while the broker as a whole fails. One row at a time then finds out whether it works.
    outage: Option<Setback>,
    /// Topics that the broker does not take. Their rows wait, and hold up no others.
    blocked: BTreeMap<String, Setback>,
}

struct Setback {
    error: Error,
    retry_at: Instant,
    /// Sends in a row that may each have left a copy.
    unknowns: u32,
}

impl Setback {
    fn after(earlier: Option<&Self>, error: Error, is_unknown: bool) -> Self {
        let unknowns = earlier.map_or(0, |earlier| earlier.unknowns) + u32::from(is_unknown);
        let wait = if is_unknown { backoff(unknowns, AFTER_FAULT, LONGEST_WAIT) } else { AFTER_FAULT };
        Self { error, retry_at: Instant::now() + wait, unknowns }
    }

    fn is_due(&self) -> bool {
        self.retry_at <= Instant::now()
    }
}

impl Outbox {
    /// Ends soon after a stop has begun.
    pub async fn replay(self: Arc<Self>, state_dir: PathBuf, lifecycle: Lifecycle) {
        let mut identity = Identity::new(&state_dir, &format!("@{}", self.name));
        let noted =
            identity.note().inspect_err(|error| warn!("a crash would stall the replay for 30 s: {error}"));
        // The replay reports a database that is down.
        let claims = Claims::new(Some(self.database.clone()), &identity, Duration::ZERO, |_| ());
        let cut = async {
            lifecycle.until(Machine::is_stopping).await;
            sleep(SETTLE_WAIT).await;
        };
        let work = async {
            self.keep_replaying(&claims, &lifecycle).await;
            claims.flush().await;
        };
        tokio::select! {
            () = cut => warn!("stopped in the middle of a batch, which will be sent again"),
            () = work => drop(noted.and_then(|()| identity.forget().inspect_err(|error| warn!("{error}")))),
        }
    }

    async fn keep_replaying(&self, claims: &Claims, lifecycle: &Lifecycle) {
        let mut progress = Progress::default();
        loop {
            let turn = self.take_turn(claims, &mut progress, lifecycle).await;
            match turn.as_ref().err().or(progress.outage.as_ref().map(|outage| &outage.error)) {
                Some(error) => self.problems.report(SUBJECT, error),
                None => self.problems.clear(SUBJECT),
            }
            for (topic, setback) in &progress.blocked {
                self.problems.report(&subject(topic), &setback.error);
            }
            let wait = if turn.is_ok() { LOOK_EVERY } else { AFTER_FAULT };
            if timeout(wait, lifecycle.until(Machine::is_stopping)).await.is_ok() {
                return;
            }
        }
    }

    async fn take_turn(&self, claims: &Claims, progress: &mut Progress, lifecycle: &Lifecycle) -> Result<()> {
        self.remove_confirmed(progress).await?;
        if !self.has_rows().await? {
            // Another instance, or an operator, has dealt with them.
            std::mem::take(progress).blocked.keys().for_each(|topic| self.problems.clear(&subject(topic)));
            return Ok(());
        }
        if progress.outage.as_ref().is_some_and(|outage| !outage.is_due()) {
            return Ok(());
        }
        let _turn = tokio::select! {
            turn = claims.claim(key::digest(&[b"outbox", self.name.as_bytes()])) => turn?,
            () = lifecycle.until(Machine::is_stopping) => return Ok(()),
        };
        let mut sent = 0;
        while !lifecycle.read(Machine::is_stopping) && progress.outage.as_ref().is_none_or(Setback::is_due) {
            let rows = self.next_rows(progress).await?;
            if rows.is_empty() {
                break;
            }
            self.deliver(rows, progress).await?;
            sent += progress.confirmed.len();
            self.remove_confirmed(progress).await?;
        }
        if sent > 100 {
            info!("replayed {sent} messages");
        }
        Ok(())
    }

    async fn next_rows(&self, progress: &mut Progress) -> Result<Vec<(i64, Outgoing)>> {
        let blocked: Vec<String> = progress.blocked.keys().cloned().collect();
        let pick = if progress.outage.is_some() { Pick::FirstOfAllBut } else { Pick::AllBut };
        let mut rows = self.read(pick(&blocked)).await?;
        // One that is due goes along with each batch, so that neither starves the other.
        let due = progress.blocked.iter().filter(|(_, setback)| setback.is_due());
        if let Some(topic) = due.min_by_key(|(_, setback)| setback.retry_at).map(|(topic, _)| topic.clone()) {
            match self.read(Pick::FirstOf(&topic)).await?.pop() {
                Some(first) => rows.insert(0, first),
                None => self.unblock(&topic, progress),
            }
        }
        Ok(rows)
    }

    async fn deliver(&self, rows: Vec<(i64, Outgoing)>, progress: &mut Progress) -> Result<()> {
        let (mut seqs, mut messages) = (Vec::new(), Vec::new());
        for (seq, message) in rows {
            if let Err(error) = self.broker.check(&message) {
                self.set_aside(seq, &error).await?;
            } else {
                seqs.push(seq);
                messages.push(message);
            }
        }
        // A broker that is down can get no copy, so waiting for it must not lengthen the wait.
        if let (Some(outage), Some(first)) = (&progress.outage, messages.first())
            && let Err(error) = self.broker.probe(first).await
            && !error.is_of_destination()
        {
            progress.outage = Some(Setback::after(Some(outage), error, false));
            return Ok(());
        }
        let results = self.problems.while_slow(SUBJECT, self.broker.send(&messages, Patience::Endless)).await;
        let (earlier_outage, mut rejected, mut setbacks) =
            (progress.outage.take(), Vec::new(), BTreeMap::new());
        for ((seq, message), sent) in seqs.into_iter().zip(&messages).zip(results) {
            let (topic, is_unknown) = (&message.content.topic, matches!(sent, Sent::Unknown(_)));
            match sent {
                Sent::Confirmed => {
                    progress.confirmed.push(seq);
                    self.unblock(topic, progress);
                }
                Sent::Rejected(error) => rejected.push((seq, error)),
                Sent::Deferred(error) | Sent::Unknown(error) if error.is_of_destination() => {
                    let setback = || Setback::after(progress.blocked.get(topic), error, is_unknown);
                    setbacks.entry(topic.clone()).or_insert_with(setback);
                }
                Sent::Deferred(error) | Sent::Unknown(error) => {
                    progress
                        .outage
                        .get_or_insert_with(|| Setback::after(earlier_outage.as_ref(), error, is_unknown));
                }
            }
        }
        progress.blocked.extend(setbacks);
        for (seq, error) in rejected {
            self.set_aside(seq, &error).await?;
        }
        Ok(())
    }

    fn unblock(&self, topic: &str, progress: &mut Progress) {
        if progress.blocked.remove(topic).is_some() {
            self.problems.clear(&subject(topic));
        }
    }

    async fn remove_confirmed(&self, progress: &mut Progress) -> Result<()> {
        if !progress.confirmed.is_empty() {
            self.remove(&progress.confirmed).await?;
            progress.confirmed.clear();
        }
        Ok(())
    }
}

fn subject(topic: &str) -> String {
    format!("replaying to {}", printable(topic))
}
