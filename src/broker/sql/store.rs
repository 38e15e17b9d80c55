//! The table behind the queue, and every statement that touches it.

use std::path::Path;
use std::time::{Duration, SystemTime};

use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteRow, SqliteSynchronous};
use sqlx::{QueryBuilder, Row, Sqlite, SqlitePool, Transaction};

use crate::broker::Settlement;
use crate::config;
use crate::error::{Context, Error, Result};
use crate::message::{Content, Message, Outgoing, epoch_millis, from_epoch_millis};

const SCHEMA_VERSION: i64 = 1;
pub(super) const LEASE: Duration = Duration::from_secs(30);
/// Well below SQLite's limit of 32,766 bound values.
const ROWS_AT_ONCE: usize = 500;

pub(super) struct Store {
    pool: SqlitePool,
}

/// One member's changes, which reach the disk together.
pub(super) struct Batch<'a> {
    transaction: Transaction<'static, Sqlite>,
    member: &'a str,
}

/// How much more a member may prefetch.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub messages: usize,
    pub bytes: usize,
    /// Whether one message may be taken even if it is larger than `bytes`.
    pub is_empty: bool,
}

fn now() -> i64 {
    epoch_millis(SystemTime::now())
}

impl Store {
    pub async fn open(path: &Path) -> Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(path)
            .create_if_missing(true)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(4));
        let pool = SqlitePoolOptions::new()
            .max_connections(1)
            .test_before_acquire(false)
            .connect_with(options)
            .await;
        let store = Self { pool: pool.context("cannot open it")? };
        match store.migrate().await.context("cannot open it")? {
            SCHEMA_VERSION => store.use_wal().await.map(|()| store),
            other => Err(Error::failed(format!(
                "its format is {other}, and this mqrun reads {SCHEMA_VERSION}; use a newer mqrun"
            ))),
        }
    }

    /// Creates the tables if there are none, and returns the format's version.
    async fn migrate(&self) -> sqlx::Result<i64> {
        let exists = || sqlx::query("SELECT 1 FROM sqlite_master WHERE name = 'mqrun_schema'");
        if exists().fetch_optional(&self.pool).await?.is_none() {
            let mut transaction = self.pool.begin_with("BEGIN IMMEDIATE").await?;
            if exists().fetch_optional(&mut *transaction).await?.is_none() {
                sqlx::raw_sql(include_str!("schema.sql")).execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
        }
        sqlx::query_scalar("SELECT version FROM mqrun_schema").fetch_one(&self.pool).await
    }

    /// SQLite does not wait for its lock when it changes the journal, so two first uses can collide.
    async fn use_wal(&self) -> Result<()> {
        let began = std::time::Instant::now();
        loop {
            match sqlx::query("PRAGMA journal_mode = WAL").execute(&self.pool).await {
                Err(_) if began.elapsed() < Duration::from_secs(4) => {
                    tokio::time::sleep(Duration::from_millis(5)).await
                }
                changed => return changed.map(drop).context("cannot open it"),
            }
        }
    }

    pub async fn insert(&self, messages: &[Outgoing]) -> sqlx::Result<()> {
        let (mut transaction, now) = (self.pool.begin_with("BEGIN IMMEDIATE").await?, now());
        for chunk in messages.chunks(ROWS_AT_ONCE) {
            let mut insert = QueryBuilder::new(
                "INSERT INTO mqrun_messages (id, topic, tag, message_keys, properties, sent_at, due_at, body) ",
            );
            insert.push_values(chunk, |mut row, Outgoing { content, delay }| {
                row.push_bind(&content.id).push_bind(&content.topic).push_bind(&content.tag);
                row.push_bind(Some(content.keys.join(" ")).filter(|keys| !keys.is_empty()));
                row.push_bind(
                    Some(&content.properties)
                        .filter(|all| !all.is_empty())
                        .map(|all| serde_json::json!(all).to_string()),
                );
                row.push_bind(epoch_millis(content.sent_at)).push_bind(now + delay.as_millis() as i64);
                row.push_bind(&content.body[..]);
            });
            insert.build().persistent(chunk.len() == 1).execute(&mut *transaction).await?;
        }
        transaction.commit().await
    }

    /// Whether a claim would find anything. It takes no write lock, so idle consumers can ask often.
    pub async fn has_work(&self, config: &config::Consumer) -> sqlx::Result<bool> {
        Ok(!next_up(&mut *self.pool.acquire().await?, config, 1).await?.is_empty())
    }

    pub async fn lag(&self, config: &config::Consumer) -> sqlx::Result<i64> {
        select("count(*)", config).build_query_scalar().fetch_one(&self.pool).await
    }

    pub async fn batch<'a>(&self, member: &'a str) -> sqlx::Result<Batch<'a>> {
        Ok(Batch { transaction: self.pool.begin_with("BEGIN IMMEDIATE").await?, member })
    }

    pub async fn close(&self) {
        self.pool.close().await;
    }
}

/// The live rows that this consumer subscribes to.
fn select(columns: &'static str, config: &config::Consumer) -> QueryBuilder<Sqlite> {
    let mut query = QueryBuilder::new("SELECT ");
    query.push(columns).push(" FROM mqrun_messages WHERE dead = 0 AND topic = ").push_bind(&config.topic);
    if !config.tags.0.is_empty() {
        query
            .push(" AND tag IN (SELECT value FROM json_each(")
            .push_bind(serde_json::json!(config.tags.0).to_string())
            .push("))");
    }
    query
}

/// The rows that may be claimed now, with their bodies' sizes.
async fn next_up(
    connection: &mut sqlx::SqliteConnection,
    config: &config::Consumer,
    most: usize,
) -> sqlx::Result<Vec<(i64, i64)>> {
    let (mut query, now) = (select("seq, length(body), max(due_at, leased_until)", config), now());
    if config.ordered {
        // Only the first may run. One sent with a delay joins the order when it is due.
        query.push(" AND (failures > 0 OR due_at <= ").push_bind(now).push(") ORDER BY seq LIMIT 1");
    } else {
        query.push(" AND due_at <= ").push_bind(now).push(" AND leased_until <= ").push_bind(now);
        query.push(" ORDER BY due_at, seq LIMIT ").push_bind(most.min(ROWS_AT_ONCE) as i64);
    }
    let rows: Vec<(i64, i64, i64)> = query.build_query_as().fetch_all(connection).await?;
    Ok(rows
        .into_iter()
        .filter(|(_, _, free_at)| *free_at <= now)
        .map(|(seq, bytes, _)| (seq, bytes))
        .collect())
}

impl Batch<'_> {
    pub async fn settle(&mut self, settlements: &[(i64, Settlement)]) -> sqlx::Result<()> {
        let mut acked = Vec::new();
        for (seq, settlement) in settlements {
            let (dead, delay, error) = match settlement {
                Settlement::Retry { delay, error } => (false, *delay, error),
                Settlement::Dead { error } => (true, Duration::ZERO, error),
                Settlement::Ack => {
                    acked.push(seq);
                    continue;
                }
                // It stays leased until the member takes it again or leaves.
                Settlement::GiveBack => continue,
            };
            let update = sqlx::query(
                "UPDATE mqrun_messages SET dead = ?, due_at = ?, last_error = substr(?, 1, 1000), failures = failures + 1,
                 member = NULL, leased_until = 0 WHERE seq = ? AND member = ?",
            );
            let update = update
                .bind(dead)
                .bind(now() + delay.as_millis() as i64)
                .bind(error)
                .bind(seq)
                .bind(self.member);
            update.execute(&mut *self.transaction).await?;
        }
        if !acked.is_empty() {
            // Done is done, whoever holds the lease by now.
            let delete =
                sqlx::query("DELETE FROM mqrun_messages WHERE seq IN (SELECT value FROM json_each(?))");
            delete.bind(serde_json::json!(acked).to_string()).execute(&mut *self.transaction).await?;
        }
        Ok(())
    }

    pub async fn claim(
        &mut self,
        config: &config::Consumer,
        room: Room,
    ) -> sqlx::Result<Vec<(i64, Message)>> {
        let (mut chosen, mut bytes) = (Vec::new(), 0);
        for (seq, size) in next_up(&mut self.transaction, config, room.messages).await? {
            bytes += size as usize;
            if bytes > room.bytes && !(room.is_empty && chosen.is_empty()) {
                break;
            }
            chosen.push(seq);
        }
        let claim = sqlx::query(
            "UPDATE mqrun_messages SET member = ?, leased_until = ? WHERE seq IN (SELECT value FROM json_each(?))
             RETURNING seq, CAST(id AS BLOB) AS id, CAST(tag AS BLOB) AS tag, CAST(message_keys AS BLOB) AS message_keys,
               CAST(properties AS BLOB) AS properties, CAST(sent_at AS INTEGER) AS sent_at,
               CAST(failures AS INTEGER) AS failures, CAST(body AS BLOB) AS body",
        );
        let claim = claim.bind(self.member).bind(lease_end()).bind(serde_json::json!(chosen).to_string());
        let rows = claim.fetch_all(&mut *self.transaction).await?;
        let mut claimed =
            rows.iter().map(|row| decode(row, &config.topic)).collect::<sqlx::Result<Vec<_>>>()?;
        claimed.sort_by_key(|(seq, _)| *seq);
        Ok(claimed)
    }

    pub async fn renew(&mut self) -> sqlx::Result<()> {
        let renew = sqlx::query("UPDATE mqrun_messages SET leased_until = ? WHERE member = ?");
        renew.bind(lease_end()).bind(self.member).execute(&mut *self.transaction).await.map(drop)
    }

    pub async fn release(&mut self, member: &str) -> sqlx::Result<()> {
        let release =
            sqlx::query("UPDATE mqrun_messages SET member = NULL, leased_until = 0 WHERE member = ?");
        release.bind(member).execute(&mut *self.transaction).await.map(drop)
    }

    pub async fn commit(self) -> sqlx::Result<()> {
        self.transaction.commit().await
    }
}

fn lease_end() -> i64 {
    now() + LEASE.as_millis() as i64
}

/// Another program may have written the row, so what is wrong with it is a defect of that message alone.
fn decode(row: &SqliteRow, topic: &str) -> sqlx::Result<(i64, Message)> {
    let sent_at = from_epoch_millis(row.try_get("sent_at")?);
    let mut content =
        Content::new(String::new(), topic.into(), row.try_get::<Vec<u8>, _>("body")?.into(), sent_at);
    let mut text = |column: &str| {
        let decoded = row.try_get::<Option<Vec<u8>>, _>(column)?.map(String::from_utf8).transpose();
        Ok::<_, sqlx::Error>(decoded.unwrap_or_else(|_| {
            content.defect = Some(format!("its `{column}` is not UTF-8"));
            None
        }))
    };
    let (id, tag, keys, properties) = (text("id")?, text("tag")?, text("message_keys")?, text("properties")?);
    (content.id, content.tag) = (id.unwrap_or_default(), tag);
    content.keys =
        keys.unwrap_or_default().split(' ').filter(|key| !key.is_empty()).map(Into::into).collect();
    match properties.map(|json| serde_json::from_str(&json)) {
        Some(Ok(properties)) => content.properties = properties,
        Some(Err(_)) => content.defect = Some("its `properties` are not a JSON object of strings".into()),
        None => {}
    }
    let failures = row.try_get::<i64, _>("failures")?.clamp(0, i32::MAX.into());
    Ok((row.try_get("seq")?, Message::new(content, failures as u32 + 1)))
}
