//! Sends what waits in the table, by one instance at a time.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Outbox;
use super::table::Pick;
use crate::config::SETTLE_WAIT;
use crate::dedup::{Claims, key};
use crate::error::Result;
use crate::identity::Identity;
use crate::lifecycle::{Lifecycle, Machine};
use crate::message::Outgoing;
use crate::text::printable;

const LOOK_EVERY: Duration = Duration::from_millis(100);
const AFTER_FAULT: Duration = Duration::from_secs(1);

/// Topics that the broker lacks. Their rows wait, and hold up no others.
struct Missing {
    topics: Vec<String>,
    tried_at: Instant,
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
        let mut missing = Missing { topics: Vec::new(), tried_at: Instant::now() };
        loop {
            let wait = match self.take_turn(claims, &mut missing, lifecycle).await {
                Ok(()) => {
                    self.troubles.clear("replaying");
                    LOOK_EVERY
                }
                Err(error) => {
                    self.troubles.report("replaying", error);
                    AFTER_FAULT
                }
            };
            if timeout(wait, lifecycle.until(Machine::is_stopping)).await.is_ok() {
                return;
            }
        }
    }

    async fn take_turn(&self, claims: &Claims, missing: &mut Missing, lifecycle: &Lifecycle) -> Result<()> {
        if !self.has_rows().await? {
            return Ok(());
        }
        let _turn = tokio::select! {
            turn = claims.claim(key::digest(&[b"outbox", self.name.as_bytes()])) => turn?,
            () = lifecycle.until(Machine::is_stopping) => return Ok(()),
        };
        let mut sent = 0;
        while !lifecycle.read(Machine::is_stopping) {
            self.try_missing(missing).await?;
            let rows = self.read(Pick::AllBut(&missing.topics)).await?;
            if rows.is_empty() {
                break;
            }
            match self.deliver(rows).await {
                Ok(count) => sent += count,
                Err(error) => match error.missing_topic() {
                    Some(topic) => {
                        self.troubles.report(&subject(topic), &error);
                        missing.topics.push(topic.into());
                    }
                    None => return Err(error),
                },
            }
        }
        if sent > 100 {
            info!("replayed {sent} messages");
        }
        Ok(())
    }

    async fn try_missing(&self, missing: &mut Missing) -> Result<()> {
        if missing.tried_at.elapsed() < AFTER_FAULT {
            return Ok(());
        }
        for topic in missing.topics.clone() {
            match self.deliver(self.read(Pick::FirstOf(&topic)).await?).await {
                Ok(_) => {
                    self.troubles.clear(&subject(&topic));
                    missing.topics.retain(|other| *other != topic);
                }
                Err(error) if error.missing_topic().is_some() => {
                    self.troubles.report(&subject(&topic), error)
                }
                Err(error) => return Err(error),
            }
        }
        missing.tried_at = Instant::now();
        Ok(())
    }

    /// Removes each row once it is confirmed, and says how many were.
    async fn deliver(&self, rows: Vec<(i64, Outgoing)>) -> Result<usize> {
        let (mut seqs, mut messages) = (Vec::new(), Vec::new());
        for (seq, message) in rows {
            if let Err(error) = self.broker.check(&message) {
                self.set_aside(seq, &error).await?;
            } else {
                seqs.push(seq);
                messages.push(message);
            }
        }
        // Only sending them one by one shows which of a batch the broker refuses.
        let (mut sent, mut next, mut step) = (0, 0, messages.len());
        while next < messages.len() {
            let part = next..next + step;
            match self.broker.send(&messages[part.clone()]).await {
                Ok(()) => sent += self.remove(&seqs[part]).await.map(|()| step)?,
                Err(error) if error.is_permanent() && step == 1 => self.set_aside(seqs[next], &error).await?,
                Err(error) if error.is_permanent() => {
                    step = 1;
                    continue;
                }
                Err(error) => return Err(error),
            }
            next += step;
        }
        Ok(sent)
    }
}

fn subject(topic: &str) -> String {
    format!("replaying to {}", printable(topic))
}
