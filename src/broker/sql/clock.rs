//! Mends a queue's rows after the database's clock was set back, which would make them wait that much longer.

use std::time::{Duration, Instant};

use crate::config::{self, MAX_SESSION_TIMEOUT};
use crate::database::row::millis;
use crate::database::{Database, sql};
use crate::error::Result;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A smaller step costs only that much time.
const SLACK_MILLIS: i64 = 2000;

/// The database's clock at the last look, and when that was.
#[derive(Default)]
pub(super) struct ClockWatch(Option<(i64, Instant)>);

impl ClockWatch {
    /// The first look always mends, as the step may have come while nobody was running.
    pub async fn look(&mut self, database: &Database, config: &config::Consumer) -> Result<()> {
        if self.0.is_some_and(|(_, at)| at.elapsed() < LOOK_EVERY) {
            return Ok(());
        }
        let expected = self.0.map_or(i64::MAX, |(then, at)| then + millis(at.elapsed()));
        let rows = database.rows(sql("SELECT CAST({now} AS {integer})")).await?;
        let seen = (rows.first().map_or(Ok(0), |row| row.number(0))?, Instant::now());
        if seen.0 < expected - SLACK_MILLIS {
            mend(database, config.topic(), config.session_timeout).await?;
        }
        self.0 = Some(seen);
        Ok(())
    }
}

async fn mend(database: &Database, topic: &str, lease: Duration) -> Result<()> {
    let (future, lease) = (format!("{{now}} + {SLACK_MILLIS}"), millis(lease));
    let undelayed = "leased_until = 0 AND failures = 0 AND abs(due_at - sent_at) < 1000";
    let changes = [
        // Its wait was set in what is now the future, and starts again.
        (
            format!("dead = 0 AND due_at > {future} AND -leased_until > {future}"),
            "due_at = due_at + leased_until + {now}, leased_until = -{now}".into(),
        ),
        // It was due when it was leased, or another program stored it with no delay.
        (
            format!(
                "dead = 0 AND due_at > {future} AND ((leased_until > 0 AND failures = 0) OR ({undelayed}))"
            ),
            "due_at = {now}".into(),
        ),
        (
            format!("leased_by > '' AND leased_until > {future} + {}", millis(MAX_SESSION_TIMEOUT)),
            format!("leased_until = {{now}} + {lease}"),
        ),
    ];
    let mut count = 0;
    for (condition, change) in changes {
        let rows = format!("WHERE topic = ? AND {condition}");
        // Looking takes no lock, and there is seldom anything to find.
        if !database
            .rows(sql(format!("SELECT 1 FROM mqrun_messages {rows} LIMIT 1")).bind(topic))
            .await?
            .is_empty()
        {
            count = count.max(
                database.run(sql(format!("UPDATE mqrun_messages SET {change} {rows}")).bind(topic)).await?,
            );
        }
    }
    if count > 0 {
        tracing::warn!("the database's clock was set back; the times of {count} messages are corrected");
    }
    Ok(())
}
