//! The statements on `mqrun_outbox`. Each read starts from the lowest row, so one that commits late is not missed.

use std::time::Duration;

use super::Outbox;
use crate::broker::{Sent, store_rows};
use crate::database::row::{CONTENT_IN, ROWS_AT_ONCE, bind_content, brief, content_out};
use crate::database::{Row, Statement, sql};
use crate::error::{Error, Result};
use crate::message::Outgoing;
use crate::pace::fitting;
use crate::text::ascii;

const BATCH_BYTES: usize = 4 << 20;

/// Which rows to read.
pub(super) enum Pick<'a> {
    FirstOf(&'a str),
    FirstOfAllBut(&'a [String]),
    AllBut(&'a [String]),
}

impl Outbox {
    fn waiting(&self, columns: &str) -> Statement {
        sql(format!("SELECT {columns} FROM mqrun_outbox WHERE broker = ? AND set_aside = 0")).bind(&self.name)
    }

    pub(super) async fn has_rows(&self) -> Result<bool> {
        Ok(!self.database.rows(self.waiting("1").push(" LIMIT 1")).await?.is_empty())
    }

    /// How many wait, and how many are set aside.
    pub(super) async fn counts(&self) -> Result<(u64, u64)> {
        let count = sql("SELECT count(*), count(nullif(set_aside, 0)) FROM mqrun_outbox WHERE broker = ?");
        let rows = self.database.rows(count.bind(&self.name)).await?;
        let (all, aside) =
            rows.first().map_or(Ok((0, 0)), |row| Ok::<_, Error>((row.number(0)?, row.number(1)?)))?;
        Ok(((all - aside).unsigned_abs(), aside.unsigned_abs()))
    }

    pub(super) async fn insert(&self, messages: &[Outgoing]) -> Vec<Sent> {
        store_rows(&self.database, messages, |portion| self.insertion(portion), "the outbox did not store it")
            .await
    }

    pub(super) fn insertion(&self, messages: &[Outgoing]) -> Statement {
        let bind = |insert, message: &Outgoing| {
            bind_content(insert, message)
                .bind(&self.name)
                .bind(message.exchange.clone())
                .bind(message.routing_key.clone())
        };
        // With no time in it, a row is not delayed by a clock that is set back.
        let row = "(?, ?, ?, ?, ?, ?, coalesce({now} + nullif(?, 0), 0), ?, ?, ?, ?)";
        sql(format!("INSERT INTO mqrun_outbox ({CONTENT_IN}, broker, exchange, routing_key) VALUES "))
            .rows(row, messages, bind)
    }

    pub(super) async fn read(&self, pick: Pick<'_>) -> Result<Vec<(i64, Outgoing)>> {
        let select = self.waiting("seq, length(body)");
        let most = if matches!(pick, Pick::AllBut(_)) { ROWS_AT_ONCE } else { 1 };
        let select = match pick {
            Pick::FirstOf(topic) => select.push(" AND topic = ?").bind(topic),
            Pick::AllBut([]) | Pick::FirstOfAllBut([]) => select,
            Pick::AllBut(topics) | Pick::FirstOfAllBut(topics) => {
                select.push(" AND topic NOT IN ").list(topics)
            }
        };
        let rows = self.database.rows(select.push(&format!(" ORDER BY seq LIMIT {most}"))).await?;
        let sized = rows
            .iter()
            .map(|row| Ok((row.number(0)?, row.number(1)? as usize)))
            .collect::<Result<Vec<_>>>()?;
        let count = fitting(sized.iter().map(|(_, size)| *size), BATCH_BYTES).max(1);
        let Some(chosen) = sized.get(..count) else { return Ok(Vec::new()) };
        let content = content_out(self.database.dialect);
        // An application's row has the same time in both columns unless it is delayed.
        let delay = "CAST(CASE WHEN due_at = sent_at THEN 0 ELSE due_at - {now} END AS {integer})";
        let columns = format!("seq, {delay}, exchange, routing_key, {content}");
        let seqs: Vec<i64> = chosen.iter().map(|(seq, _)| *seq).collect();
        let select =
            sql(format!("SELECT {columns} FROM mqrun_outbox WHERE seq IN ")).list(seqs).push(" ORDER BY seq");
        self.database.rows(select).await?.iter().map(outgoing).collect()
    }

    pub(super) async fn remove(&self, seqs: &[i64]) -> Result<()> {
        self.database.run(sql("DELETE FROM mqrun_outbox WHERE seq IN ").list(seqs)).await.map(drop)
    }

    pub(super) async fn set_aside(&self, seq: i64, error: &str) -> Result<()> {
        let update = sql("UPDATE mqrun_outbox SET set_aside = 1, last_error = ? WHERE seq = ?");
        // Every encoding that a database may have holds ASCII.
        self.database.run(update.bind(ascii(&brief(error))).bind(seq)).await?;
        tracing::error!("row {seq} can never be sent, and is set aside: {error}");
        Ok(())
    }
}

fn outgoing(row: &Row) -> Result<(i64, Outgoing)> {
    let delay = Duration::from_millis(row.number(1)?.max(0).unsigned_abs());
    Ok((
        row.number(0)?,
        Outgoing {
            has_own_id: true,
            content: row.content(4)?,
            delay,
            exchange: row.text(2)?,
            routing_key: row.text(3)?,
        },
    ))
}
