//! The usual round on PostgreSQL, in two statements where the portable one takes up to seven.

use std::collections::{HashMap, HashSet};

use super::key::{Digest, sorted};
use super::{Round, Verdict};
use crate::database::row::millis;
use crate::database::{Database, Row, sql};
use crate::error::{Error, Result};

/// The digests in one bound value, in order. With that, the text is the same for any number of them.
/// `OFFSET 0` hides that number from the planner, which would otherwise plan each round anew.
const DIGESTS: &str = "SELECT substring(joined FROM start FOR 32) AS digest \
    FROM (SELECT CAST(? AS BYTEA) AS joined OFFSET 0) bound, generate_series(1, length(joined), 32) start";

/// Does all but the renewals. A wanted key has no verdict unless it is new or plainly done, and may then have a claim.
pub(super) async fn quick_round(database: &Database, round: &Round<'_>) -> Result<Vec<Option<Verdict>>> {
    let unclaimed = write(database, round).await?;
    // This must be a later statement: another may have claimed and finished a key while that one ran.
    let records = time_left(database, &round.wanted).await?;
    let verdict = |key| match (unclaimed.contains(key), records.get(key)) {
        (false, None) => Some(Verdict::Granted),
        (true, Some(1..)) => Some(Verdict::Done),
        _ => None,
    };
    Ok(round.wanted.iter().map(verdict).collect())
}

/// Finishes, releases, and claims the keys that neither table has. Gives the wanted keys that it did not claim.
async fn write(database: &Database, round: &Round<'_>) -> Result<HashSet<Digest>> {
    // Joins would be planned while the tables are small, and then read them whole. These forms always use the key.
    let statement = sql(format!(
        "WITH finished AS (
            INSERT INTO mqrun_done (digest, ends_at) SELECT digest, {{now}} + ? FROM ({DIGESTS}) finished
            ON CONFLICT (digest) DO UPDATE SET ends_at = excluded.ends_at
        ), released AS (
            DELETE FROM mqrun_claims WHERE holder = ? AND digest = ANY (ARRAY({DIGESTS}))
        ), wanted AS ({DIGESTS}), claimed AS (
            INSERT INTO mqrun_claims (digest, holder, ends_at) SELECT digest, ?, {{now}} + ? FROM wanted
            WHERE (SELECT 1 FROM mqrun_claims WHERE digest = wanted.digest) IS NULL
                AND (SELECT 1 FROM mqrun_done WHERE digest = wanted.digest) IS NULL
            ON CONFLICT (digest) DO NOTHING RETURNING digest
        ) SELECT digest FROM wanted EXCEPT SELECT digest FROM claimed"
    ))
    .bind(millis(round.keep))
    .bind(sorted(&round.finished).concat())
    .bind(round.holder)
    .bind(sorted(round.finished.iter().chain(&round.released)).concat())
    .bind(sorted(&round.wanted).concat())
    .bind(round.holder)
    .bind(millis(round.lease));
    database.rows(statement).await?.iter().map(digest).collect()
}

/// For each of these keys that has a record, its milliseconds to live.
async fn time_left(database: &Database, keys: &[Digest]) -> Result<HashMap<Digest, i64>> {
    if keys.is_empty() {
        return Ok(HashMap::new());
    }
    let look =
        format!("SELECT digest, ends_at - {{now}} FROM mqrun_done WHERE digest = ANY (ARRAY({DIGESTS}))");
    let rows = database.rows(sql(look).bind(keys.concat())).await?;
    rows.iter().map(|row| Ok((digest(row)?, row.number(1)?))).collect()
}

fn digest(row: &Row) -> Result<Digest> {
    let digest = row.bytes(0)?.and_then(|bytes| Digest::try_from(bytes).ok());
    digest.ok_or_else(|| Error::failed("the store gave a digest that was not asked for"))
}
