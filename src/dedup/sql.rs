//! Claims and records in an SQL database.

use std::collections::HashMap;
use std::sync::LazyLock;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::key::Digest;
use super::{ROUND_KEYS, Round, Store, Verdict, follow_ups, key::sorted, postgres};
use crate::database::row::millis;
use crate::database::{Database, Dialect, Session, Statement, sql};
use crate::error::Result;
use crate::message::Inserts;

const INSERT_DONE: &str = "INSERT INTO mqrun_done (digest, ends_at) VALUES ";

/// In milliseconds. A claim that ends later was made before the clock was set back, and is not being renewed.
const LONGEST_CLAIM: i64 = crate::config::MAX_SESSION_TIMEOUT.as_millis() as i64 + 5000;

/// What the tables say of a key. Of two things, the later here counts.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Found {
    Ours,
    Expired,
    Theirs,
    Done,
}

impl Store for Database {
    fn round<'a>(&'a self, round: &'a Round<'a>) -> BoxFuture<'a, Result<Vec<Verdict>>> {
        async move {
            if self.dialect != Dialect::Postgres || !round.renewed.is_empty() {
                return portable_round(self, round).await;
            }
            let quick = postgres::quick_round(self, round).await?;
            let open = round.wanted.iter().zip(&quick).filter(|(_, verdict)| verdict.is_none());
            let open: Vec<Digest> = open.map(|(key, _)| *key).collect();
            let mut rest = Vec::new().into_iter();
            if !open.is_empty() {
                let (finished, renewed) = (Vec::new(), Vec::new());
                let again = Round { finished, released: open.clone(), renewed, wanted: open, ..*round };
                rest = portable_round(self, &again).await?.into_iter();
            }
            Ok(quick.into_iter().filter_map(|verdict| verdict.or_else(|| rest.next())).collect())
        }
        .boxed()
    }

    fn sweep(&self) -> BoxFuture<'_, Result<bool>> {
        async {
            let mut is_full = false;
            for table in ["mqrun_claims", "mqrun_done"] {
                let expired =
                    format!("SELECT digest FROM {table} WHERE ends_at <= {{now}} LIMIT {ROUND_KEYS}");
                let rows = self.rows(sql(expired)).await?;
                let digests = rows.iter().map(|row| row.bytes(0)).collect::<Result<Vec<_>>>()?;
                if !digests.is_empty() {
                    is_full |= digests.len() == ROUND_KEYS;
                    self.run(
                        sql(format!("DELETE FROM {table} WHERE ends_at <= {{now}} AND digest IN "))
                            .list(digests),
                    )
                    .await?;
                }
            }
            Ok(is_full)
        }
        .boxed()
    }

    /// The first fails on a record that is there, which is what rolls back a second run.
    fn inserts(&self) -> Option<Inserts> {
        static INSERTS: LazyLock<[[String; 2]; 3]> = LazyLock::new(|| {
            [(Dialect::Sqlite, "?", "?"), (Dialect::MySql, "?", "?"), (Dialect::Postgres, "$1", "$2")].map(
                |(dialect, bytes, keep)| {
                    let values = format!("{bytes}, {} + {keep})", dialect.now());
                    [format!("{INSERT_DONE}({values}"), format!("{}{values}", follow_ups::INSERT)]
                },
            )
        });
        let [done, follow_ups] = self.dialect.pick(INSERTS.each_ref());
        Some(Inserts { done, follow_ups })
    }

    fn follow_ups<'a>(&'a self, keys: &'a [Digest]) -> BoxFuture<'a, Result<Vec<Vec<u8>>>> {
        async { Ok(follow_ups::read(self, keys).await?.into_iter().map(|(_, row)| row).collect()) }.boxed()
    }

    fn keep_follow_ups<'a>(
        &'a self,
        key: Digest,
        row: &'a [u8],
        replaces: bool,
    ) -> BoxFuture<'a, Result<()>> {
        follow_ups::keep(self, key, row, replaces).boxed()
    }

    fn forget_follow_ups<'a>(&'a self, keys: &'a [Digest]) -> BoxFuture<'a, Result<()>> {
        async { follow_ups::remove(self, &follow_ups::read(self, keys).await?).await }.boxed()
    }
}

async fn portable_round(database: &Database, round: &Round<'_>) -> Result<Vec<Verdict>> {
    let mut session = database.begin().await?;
    finish(&mut session, round).await?;
    let verdicts = claim(&mut session, round).await?;
    session.commit().await.map(|()| verdicts)
}

fn among<'a>(statement: Statement, keys: impl IntoIterator<Item = &'a Digest, IntoIter: Clone>) -> Statement {
    statement.push(" digest IN ").list(keys.into_iter().map(|key| &key[..]))
}

async fn finish(session: &mut Session<'_>, round: &Round<'_>) -> Result<()> {
    if !round.finished.is_empty() {
        let bind = |insert: Statement, key: &Digest| insert.bind(&key[..]).bind(millis(round.keep));
        let or_extend = session.dialect().or_replace("digest", &["ends_at"]);
        session
            .run(sql(INSERT_DONE).rows("(?, {now} + ?)", &sorted(&round.finished), bind).push(&or_extend))
            .await?;
    }
    release(session, round, &sorted(round.finished.iter().chain(&round.released))).await?;
    if !round.renewed.is_empty() {
        let renew = sql("UPDATE mqrun_claims SET ends_at = {now} + ? WHERE holder = ? AND");
        session.run(among(renew.bind(millis(round.lease)).bind(round.holder), &round.renewed)).await?;
    }
    Ok(())
}

async fn release(session: &mut Session<'_>, round: &Round<'_>, keys: &[Digest]) -> Result<()> {
    if !keys.is_empty() {
        session
            .run(among(sql("DELETE FROM mqrun_claims WHERE holder = ? AND").bind(round.holder), keys))
            .await?;
    }
    Ok(())
}

async fn claim(session: &mut Session<'_>, round: &Round<'_>) -> Result<Vec<Verdict>> {
    // Looking first keeps an insert from waiting on a row that its holder is deleting.
    let mut found = look(session, round, &round.wanted).await?;
    let free = sorted(
        round.wanted.iter().filter(|key| found.get(*key).is_none_or(|found| *found <= Found::Expired)),
    );
    if !free.is_empty() {
        if free.iter().any(|key| found.contains_key(key)) {
            let void = sql(format!(
                "DELETE FROM mqrun_claims WHERE (ends_at - {{now}} NOT BETWEEN 1 AND {LONGEST_CLAIM} OR holder IN "
            ));
            let holders = round.previous.iter().map(String::as_str).chain([round.holder]);
            session.run(among(void.list(holders).push(") AND"), &free)).await?;
            session.run(among(sql("DELETE FROM mqrun_done WHERE ends_at <= {now} AND"), &free)).await?;
            found.retain(|_, found| *found > Found::Expired);
        }
        let bind = |insert: Statement, key: &Digest| {
            insert.bind(&key[..]).bind(round.holder).bind(millis(round.lease))
        };
        let insert = sql("INSERT INTO mqrun_claims (digest, holder, ends_at) VALUES ").rows(
            "(?, ?, {now} + ?)",
            &free,
            bind,
        );
        session.run(insert.push(&session.dialect().or_keep("digest"))).await?;
        // Another may have claimed one meanwhile, and even finished it.
        found.extend(look(session, round, &free).await?);
        release(session, round, &sorted(free.iter().filter(|key| found.get(*key) != Some(&Found::Ours))))
            .await?;
    }
    let verdict = |key| match found.get(key) {
        Some(Found::Ours) => Verdict::Granted,
        Some(Found::Done) => Verdict::Done,
        _ => Verdict::Busy,
    };
    Ok(round.wanted.iter().map(verdict).collect())
}

async fn look(
    session: &mut Session<'_>,
    round: &Round<'_>,
    keys: &[Digest],
) -> Result<HashMap<Digest, Found>> {
    let mut all = HashMap::new();
    if keys.is_empty() {
        return Ok(all);
    }
    let claims = among(sql("SELECT digest, ends_at - {now}, holder FROM mqrun_claims WHERE"), keys);
    let both =
        among(claims.push(" UNION ALL SELECT digest, ends_at - {now}, NULL FROM mqrun_done WHERE"), keys);
    for row in session.rows(both).await? {
        let found = match row.text(2)? {
            _ if row.number(1)? <= 0 => Found::Expired,
            None => Found::Done,
            Some(holder) if holder == round.holder => Found::Ours,
            Some(holder) if round.previous.contains(&holder) => Found::Expired,
            Some(_) if row.number(1)? > LONGEST_CLAIM => Found::Expired,
            Some(_) => Found::Theirs,
        };
        if let Some(key) = row.bytes(0)?.and_then(|key| Digest::try_from(key).ok()) {
            let known = all.entry(key).or_insert(found);
            if found > *known {
                *known = found;
            }
        }
    }
    Ok(all)
}
