//! Follow-ups that wait beside their message's record. They are rows of `mqrun_outbox` under a name that no broker can
//! have, so no outbox replays them. Each body begins with the record's key.

use super::ROUND_KEYS;
use super::key::Digest;
use crate::database::{Database, sql};
use crate::error::Result;

/// The body and the time to keep it follow.
pub(super) const INSERT: &str =
    "INSERT INTO mqrun_outbox (broker, topic, body, due_at) VALUES ('@follow-ups', '', ";

/// Each with its `seq`.
pub(super) async fn read(database: &Database, keys: &[Digest]) -> Result<Vec<(i64, Vec<u8>)>> {
    let mut all = Vec::new();
    for keys in keys.chunks(ROUND_KEYS) {
        let select = sql(
            "SELECT seq, body FROM mqrun_outbox WHERE broker = '@follow-ups' AND set_aside = 0 AND substr(body, 1, 32) IN ",
        );
        for row in database.rows(select.list(keys.iter().map(|key| &key[..]))).await? {
            all.push((row.number(0)?, row.bytes(1)?.unwrap_or_default()));
        }
    }
    Ok(all)
}

pub(super) async fn keep(database: &Database, key: Digest, row: &[u8], replaces: bool) -> Result<()> {
    let earlier = read(database, &[key]).await?;
    let is_kept = earlier.iter().any(|(_, kept)| !replaces || kept == row);
    if is_kept
        || database.rows(sql("SELECT 1 FROM mqrun_done WHERE digest = ?").bind(&key[..])).await?.is_empty()
    {
        return Ok(());
    }
    database.run(sql(INSERT).push("?, {now})").bind(row)).await?;
    remove(database, &earlier).await
}

pub(super) async fn remove(database: &Database, rows: &[(i64, Vec<u8>)]) -> Result<()> {
    for rows in rows.chunks(ROUND_KEYS) {
        database
            .run(sql("DELETE FROM mqrun_outbox WHERE seq IN ").list(rows.iter().map(|(seq, _)| *seq)))
            .await?;
    }
    Ok(())
}
