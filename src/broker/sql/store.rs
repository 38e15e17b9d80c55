//! The statements by which members take rows from the queue's table and settle them.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crate::broker::{Backoff, Fetched, History, Settlement, Ticket};
use crate::config;
use crate::database::row::{CONTENT_IN, ROWS_AT_ONCE, bind_content, brief, content_out, millis};
use crate::database::{Database, Row, Session, Statement, sql};
use crate::dedup::key::digest;
use crate::error::Result;
use crate::message::{Message, Outgoing};
use crate::pace::fitting;

/// A row that was leased was due, unless it waits for a retry in place.
const RELEASE: &str = "UPDATE mqrun_messages SET leased_by = NULL, \
    leased_until = CASE WHEN failures > 0 AND due_at > {now} THEN -{now} ELSE -due_at END";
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

#[derive(Clone)]
pub(super) enum Change {
    /// The row keeps its lease.
    Failed(Backoff),
    Settled(Settlement),
}

impl Change {
    pub fn error_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::Failed(Backoff { error, .. }) => Some(error),
            Self::Settled(Settlement::Retry { error, .. } | Settlement::Dead { error }) => Some(error),
            Self::Settled(_) => None,
        }
    }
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
    let select = sql(format!("SELECT {columns} FROM mqrun_messages WHERE topic = ?")).bind(config.topic());
    if config.tags.0.is_empty() { select } else { select.push(" AND tag IN ").list(&config.tags.0) }
}

impl Room {
    fn lapsed_by(self) -> &'static str {
        if self.spares_lapsed { "0" } else { "{now}" }
    }
}

/// The rows that are next, each with its body's size.
fn next_up(config: &config::Consumer, member: &str, room: Room) -> Statement {
    let select = select("seq, length(body)", config);
    let select = if config.keeps_order() {
        select.push(IN_ORDER).push(" AND (leased_by IS NULL OR leased_by <> ?) ORDER BY seq").bind(member)
    } else {
        select.push(DUE).push(&format!(" AND leased_until <= {} ORDER BY due_at, seq", room.lapsed_by()))
    };
    select.push(" LIMIT ?").bind(room.messages.min(ROWS_AT_ONCE) as i64)
}

/// Gives a row if another member has the topic, where one at a time may.
fn other_holder(config: &config::Consumer, member: &str, room: Room) -> Statement {
    let leased =
        format!(" AND leased_by > '' AND leased_by <> ? AND leased_until > {} LIMIT 1", room.lapsed_by());
    select("1", config).push(&leased).bind(member)
}

/// Whether a claim would find anything. It takes no lock, so idle consumers can ask often.
pub(super) async fn has_work(
    database: &Database,
    config: &config::Consumer,
    member: &str,
    room: Room,
) -> Result<bool> {
    if config.keeps_order() && !database.rows(other_holder(config, member, room)).await?.is_empty() {
        return Ok(false);
    }
    Ok(!database.rows(next_up(config, member, Room { messages: 1, ..room })).await?.is_empty())
}

pub(super) async fn has_leases(database: &Database, member: &str, seqs: &[i64]) -> Result<bool> {
    let kept = sql("SELECT seq FROM mqrun_messages WHERE leased_by = ? AND seq IN ").bind(member).list(seqs);
    Ok(database.rows(kept).await?.len() == seqs.len())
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
        .rows(select("count(*)", config).push(if config.keeps_order() { IN_ORDER } else { LAGGING }))
        .await?;
    rows.first().map_or(Ok(0), |row| row.number(0).map(i64::unsigned_abs))
}

/// Rows can commit out of order, so without this two members could each see another one first.
async fn lock_topic(session: &mut Session<'_>, topic: &str) -> Result<()> {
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
        if config.keeps_order() {
            lock_topic(&mut session, config.topic()).await?;
        }
        Ok(Self { session, config, member })
    }

    pub async fn change(&mut self, changes: &[(i64, Change)]) -> Result<()> {
        let mut acked = Vec::new();
        for (seq, change) in changes {
            let (dead, delay, error) = match change {
                Change::Failed(backoff) => {
                    self.back_off(*seq, backoff).await?;
                    continue;
                }
                Change::Settled(Settlement::Retry { delay, error }) => (0, *delay, error),
                Change::Settled(Settlement::Dead { error }) => (1, Duration::ZERO, error),
                Change::Settled(Settlement::Ack) => {
                    acked.push(*seq);
                    continue;
                }
                Change::Settled(Settlement::GiveBack) => continue,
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

    async fn back_off(&mut self, seq: i64, backoff: &Backoff) -> Result<()> {
        let update = sql(
            "UPDATE mqrun_messages SET due_at = {now} + ?, last_error = ?, failures = ? WHERE seq = ? AND leased_by = ?",
        );
        let wait = millis(backoff.retry_at.saturating_duration_since(Instant::now()));
        let failures = i32::try_from(backoff.attempt - 1).unwrap_or(i32::MAX);
        self.session
            .run(update.bind(wait).bind(brief(&backoff.error)).bind(failures).bind(seq).bind(self.member))
            .await
            .map(drop)
    }

    pub async fn claim(&mut self, room: Room) -> Result<Vec<Fetched>> {
        let keeps_order = self.config.keeps_order();
        if keeps_order && !self.session.rows(other_holder(self.config, self.member, room)).await?.is_empty() {
            return Ok(Vec::new());
        }
        let next =
            next_up(self.config, self.member, room).push(if keeps_order { " {lock}" } else { " {skip}" });
        let sized = |row: &Row| Ok((row.number(0)?, row.number(1)? as usize));
        let free = self.session.rows(next).await?.iter().map(sized).collect::<Result<Vec<_>>>()?;
        let count = fitting(free.iter().map(|(_, size)| *size), room.bytes).max(room.is_empty.into());
        let seqs: Vec<i64> = free.iter().take(count).map(|(seq, _)| *seq).collect();
        if seqs.is_empty() {
            return Ok(Vec::new());
        }
        let lease = sql("UPDATE mqrun_messages SET leased_by = ?, leased_until = {now} + ? WHERE seq IN ");
        self.session
            .run(lease.bind(self.member).bind(millis(self.config.session_timeout)).list(&seqs))
            .await?;
        let columns = message_columns(self.session.dialect());
        let read = sql(format!(
            "SELECT {columns}, CAST(due_at - {{now}} AS {{integer}}), last_error FROM mqrun_messages WHERE seq IN "
        ));
        let fetched = |row: &Row| {
            let ((seq, message), mut history) = (message(row)?, History::Clean);
            if keeps_order && message.attempt() > 1 {
                let wait = Duration::from_millis(row.number(9)?.max(0).unsigned_abs())
                    .min(config::HumanDuration::LONGEST);
                let error = row.text(10)?.unwrap_or_default();
                history = History::Failed(
                    Backoff { attempt: message.attempt(), error, retry_at: Instant::now() + wait }.into(),
                );
            }
            Ok(Fetched { ticket: Ticket { queue: 0, offset: seq }, message, history })
        };
        self.session.rows(read.list(&seqs).push(" ORDER BY seq")).await?.iter().map(fetched).collect()
    }

    /// Releases any row of this member's that it does not know of. False if another has taken one of these.
    pub async fn renew(&mut self, held: &HashSet<i64>) -> Result<bool> {
        let own = |start: &str| {
            sql(format!("{start} WHERE topic = ? AND leased_by = ?"))
                .bind(self.config.topic())
                .bind(self.member)
        };
        let renew = own(&format!(
            "UPDATE mqrun_messages SET leased_until = {{now}} + {}",
            millis(self.config.session_timeout)
        ));
        self.session.run(renew).await?;
        let rows = self.session.rows(own("SELECT seq FROM mqrun_messages")).await?;
        let leased = rows.iter().map(|row| row.number(0)).collect::<Result<HashSet<i64>>>()?;
        for strays in leased.difference(held).copied().collect::<Vec<_>>().chunks(ROWS_AT_ONCE) {
            self.session.run(own(RELEASE).push(" AND seq IN ").list(strays)).await?;
        }
        Ok(held.is_subset(&leased))
    }

    pub async fn release(&mut self, member: &str) -> Result<()> {
        let release = sql(RELEASE).push(" WHERE topic = ? AND leased_by = ?");
        self.session.run(release.bind(self.config.topic()).bind(member)).await.map(drop)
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
    let (seq, mut content) = (row.number(0)?, row.content(2)?);
    content.offset = Some(seq);
    Ok((seq, Message::new(content, failures as u32 + 1)))
}
