//! The statements by which members take rows from the queue's table and settle them.

use std::collections::HashSet;
use std::time::Duration;

use crate::broker::Settlement;
use crate::config;
use crate::database::row::{CONTENT_IN, ROWS_AT_ONCE, bind_content, brief, content_out, millis};
use crate::database::{Database, Row, Session, Statement, sql};
use crate::dedup::key::digest;
use crate::error::Result;
use crate::message::{Message, Outgoing};
use crate::pace::fitting;

pub(super) const LEASE: Duration = Duration::from_secs(30);

const DUE: &str = " AND dead = 0 AND due_at <= {now}";
/// A row that was sent with a delay joins the order when it is due, and any other whatever the clock says.
pub(super) const IN_ORDER: &str =
    " AND dead = 0 AND (failures > 0 OR due_at <= {now} OR due_at <= -leased_until)";
const LAGGING: &str = " AND dead = 0 AND (due_at <= {now} OR due_at <= -leased_until)";

/// One member's changes, which reach the disk together.
pub(super) struct Batch<'a> {
    session: Session<'a>,
    config: &'a config::Consumer,
    member: &'a str,
}

/// How much more a member may prefetch.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub messages: usize,
    pub bytes: usize,
    /// Whether one message may be taken even if it is larger than `bytes`.
    pub is_empty: bool,
    /// Whether to leave rows whose lease has run out to the member that had them.
    pub spares_lapsed: bool,
}

pub(super) fn insert(messages: &[Outgoing]) -> Statement {
    let row = "(?, ?, ?, ?, ?, ?, {now} + ?, ?, -{now})";
    sql(format!("INSERT INTO mqrun_messages ({CONTENT_IN}, leased_until) VALUES ")).rows(
        row,
        messages,
        bind_content,
    )
}

/// The rows that this consumer subscribes to. More conditions can follow.
pub(super) fn select(columns: &str, config: &config::Consumer) -> Statement {
    let select = sql(format!("SELECT {columns} FROM mqrun_messages WHERE topic = ?")).bind(&config.topic);
    if config.tags.0.is_empty() { select } else { select.push(" AND tag IN ").list(&config.tags.0) }
}

/// The rows that are next, each with its body's size and a number that is above 0 if it cannot be claimed.
fn next_up(config: &config::Consumer, room: Room) -> Statement {
    let lapsed_by = if room.spares_lapsed { "0" } else { "{now}" };
    let wait = format!("CASE WHEN leased_until > {lapsed_by} THEN 1 ELSE due_at - {{now}} END");
    let select = select(&format!("seq, length(body), CAST({wait} AS {{integer}})"), config);
    if config.ordered {
        select.push(IN_ORDER).push(" ORDER BY seq LIMIT 1")
    } else {
        select
            .push(DUE)
            .push(&format!(" AND leased_until <= {lapsed_by} ORDER BY due_at, seq LIMIT ?"))
            .bind(room.messages.min(ROWS_AT_ONCE) as i64)
    }
}

fn claimable(rows: Vec<Row>) -> Result<Vec<(i64, usize)>> {
    let mut free = Vec::new();
    for row in rows {
        if row.number(2)? <= 0 {
            free.push((row.number(0)?, row.number(1)? as usize));
        }
    }
    Ok(free)
}

/// Whether a claim would find anything. It takes no lock, so idle consumers can ask often.
pub(super) async fn has_work(database: &Database, config: &config::Consumer, room: Room) -> Result<bool> {
    Ok(!claimable(database.rows(next_up(config, Room { messages: 1, ..room })).await?)?.is_empty())
}

/// Whether it has no rows at all, due or not.
pub(super) async fn is_empty(database: &Database, config: &config::Consumer) -> Result<bool> {
    Ok(database.rows(select("1", config).push(" AND dead = 0 LIMIT 1")).await?.is_empty())
}

pub(super) async fn newest(database: &Database) -> Result<i64> {
    let rows = database.rows(sql("SELECT seq FROM mqrun_messages ORDER BY seq DESC LIMIT 1")).await?;
    rows.first().map_or(Ok(0), |row| row.number(0))
}

pub(super) async fn lag(database: &Database, config: &config::Consumer) -> Result<u64> {
    let rows = database
        .rows(select("count(*)", config).push(if config.ordered { IN_ORDER } else { LAGGING }))
        .await?;
    rows.first().map_or(Ok(0), |row| row.number(0).map(i64::unsigned_abs))
}

/// Rows can commit out of order, so without this two members could each see another one first.
async fn lock_topic(session: &mut Session<'_>, topic: &str) -> Result<()> {
    // Members of the first release lock this row in place of the topic's.
    session.rows(sql("SELECT version FROM mqrun_schema {share}")).await?;
    let key = digest(&[b"order", topic.as_bytes()]);
    let take = || sql("SELECT ends_at FROM mqrun_claims WHERE digest = ? {lock}").bind(&key[..]);
    if session.rows(take()).await?.is_empty() {
        let add = sql("INSERT INTO mqrun_claims (digest, holder, ends_at) VALUES (?, 'order', ?)");
        session.run(add.bind(&key[..]).bind(i64::MAX).push(&session.dialect().or_keep("digest"))).await?;
        session.rows(take()).await?;
    }
    Ok(())
}

impl<'a> Batch<'a> {
    pub async fn begin(
        database: &'a Database,
        config: &'a config::Consumer,
        member: &'a str,
    ) -> Result<Self> {
        let mut session = database.begin().await?;
        if config.ordered {
            lock_topic(&mut session, &config.topic).await?;
        }
        Ok(Self { session, config, member })
    }

    pub async fn settle(&mut self, settlements: &[(i64, Settlement)]) -> Result<()> {
        let mut acked = Vec::new();
        for (seq, settlement) in settlements {
            let (dead, delay, error) = match settlement {
                Settlement::Retry { delay, error } => (0, *delay, error),
                Settlement::Dead { error } => (1, Duration::ZERO, error),
                Settlement::Ack => {
                    acked.push(*seq);
                    continue;
                }
                // It stays leased until the member takes it again or leaves.
                Settlement::GiveBack => continue,
            };
            let update = sql(
                "UPDATE mqrun_messages SET dead = ?, due_at = {now} + ?, last_error = ?, failures = failures + 1, \
                leased_by = NULL, leased_until = -{now} WHERE seq = ? AND leased_by = ?",
            );
            self.session
                .run(update.bind(dead).bind(millis(delay)).bind(brief(error)).bind(seq).bind(self.member))
                .await?;
        }
        // Done is done, whoever holds the lease by now.
        for seqs in acked.chunks(ROWS_AT_ONCE) {
            self.session.run(sql("DELETE FROM mqrun_messages WHERE seq IN ").list(seqs)).await?;
        }
        Ok(())
    }

    pub async fn claim(&mut self, room: Room) -> Result<Vec<(i64, Message)>> {
        let locking = if self.config.ordered { " {lock}" } else { " {skip}" };
        let free = claimable(self.session.rows(next_up(self.config, room).push(locking)).await?)?;
        let count = fitting(free.iter().map(|(_, size)| *size), room.bytes).max(room.is_empty.into());
        let seqs: Vec<i64> = free.iter().take(count).map(|(seq, _)| *seq).collect();
        if seqs.is_empty() || (self.config.ordered && self.is_any_leased().await?) {
            return Ok(Vec::new());
        }
        let lease = sql("UPDATE mqrun_messages SET leased_by = ?, leased_until = {now} + ? WHERE seq IN ");
        self.session.run(lease.bind(self.member).bind(millis(LEASE)).list(&seqs)).await?;
        let columns = message_columns(self.session.dialect());
        let read = sql(format!("SELECT {columns} FROM mqrun_messages WHERE seq IN "))
            .list(&seqs)
            .push(" ORDER BY seq");
        self.session.rows(read).await?.iter().map(message).collect()
    }

    async fn is_any_leased(&mut self) -> Result<bool> {
        let leased = select("1", self.config).push(" AND leased_by > '' AND leased_until > {now} LIMIT 1");
        Ok(!self.session.rows(leased).await?.is_empty())
    }

    /// Only these: a claim whose answer was lost must run out. Returns those that another has taken.
    pub async fn renew(&mut self, held: &[i64]) -> Result<HashSet<i64>> {
        let mut lost: HashSet<i64> = held.iter().copied().collect();
        for seqs in held.chunks(ROWS_AT_ONCE) {
            let renew =
                sql("UPDATE mqrun_messages SET leased_until = {now} + ? WHERE leased_by = ? AND seq IN ");
            self.session.run(renew.bind(millis(LEASE)).bind(self.member).list(seqs)).await?;
            let kept = sql("SELECT seq FROM mqrun_messages WHERE leased_by = ? AND seq IN ");
            for row in self.session.rows(kept.bind(self.member).list(seqs)).await? {
                lost.remove(&row.number(0)?);
            }
        }
        Ok(lost)
    }

    pub async fn release(&mut self, member: &str) -> Result<()> {
        let release = sql(
            "UPDATE mqrun_messages SET leased_by = NULL, leased_until = -due_at WHERE topic = ? AND leased_by = ?",
        );
        self.session.run(release.bind(&self.config.topic).bind(member)).await.map(drop)
    }

    pub async fn commit(mut self) -> Result<()> {
        self.session.commit().await
    }
}

/// The nine columns that [`message`] reads.
pub(super) fn message_columns(dialect: crate::database::Dialect) -> String {
    format!("seq, CAST(failures AS {{integer}}), {}", content_out(dialect))
}

pub(super) fn message(row: &Row) -> Result<(i64, Message)> {
    let failures = row.number(1)?.clamp(0, i32::MAX.into());
    Ok((row.number(0)?, Message::new(row.content(2)?, failures as u32 + 1)))
}
