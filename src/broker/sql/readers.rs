//! Which group takes a topic's messages. Each goes to one consumer, so a second group would take half of the first one's.
//!
//! A group leases a row of `mqrun_claims` for each of its tags, or one for all tags. The lease outlasts a restart.

use std::time::Duration;

use super::group::{FORMAT, of_topic, range};
use crate::config;
use crate::database::row::millis;
use crate::database::{Database, sql};
use crate::dedup::key::{Digest, digest};
use crate::error::{Error, Result};
use crate::text::printable;

const KIND: &str = "readers";
const LEASE: Duration = Duration::from_secs(60);
pub(super) const RENEW_EVERY: Duration = Duration::from_secs(20);

fn key(config: &config::Consumer, tag: &str) -> Digest {
    of_topic(KIND, config.topic(), digest(&[FORMAT.as_bytes(), tag.as_bytes()]))
}

fn keys(config: &config::Consumer) -> Vec<Digest> {
    match config.tags.0.is_empty() {
        true => vec![key(config, "*")],
        false => config.tags.0.iter().map(|tag| key(config, tag)).collect(),
    }
}

/// The refusal, if another group takes some of the same messages.
pub(super) async fn find_rival(database: &Database, config: &config::Consumer) -> Result<Option<Error>> {
    let mut select = range("holder", KIND, config.topic())
        .push(" AND ends_at > {now} AND holder <> ?")
        .bind(&config.group);
    if !config.tags.0.is_empty() {
        let overlapping = [keys(config), vec![key(config, "*")]].concat();
        select = select.push(" AND digest IN ").list(overlapping.iter().map(|key| &key[..]));
    }
    let Some(row) = database.rows(select.push(" LIMIT 1")).await?.pop() else { return Ok(None) };
    let rival = match row.text(0)?.filter(|group| !group.is_empty()) {
        Some(group) => format!("group {}", printable(&group)),
        None => "a consumer with no group".into(),
    };
    Ok(Some(Error::failed(format!(
        "{rival} takes the same messages of {}, and this broker gives each to one consumer, so this one takes none; \
         give each group a topic of its own, or if the group was renamed, wait until the old one has been gone for a minute",
        config.topic()
    ))))
}

/// Takes or renews the leases, unless there is a rival.
pub(super) async fn lease(database: &Database, config: &config::Consumer) -> Result<Option<Error>> {
    if let Some(rival) = find_rival(database, config).await? {
        return Ok(Some(rival));
    }
    for key in keys(config) {
        let renew = sql(
            "UPDATE mqrun_claims SET holder = ?, ends_at = {now} + ? WHERE digest = ? AND (holder = ? OR ends_at <= {now})",
        );
        if database
            .run(renew.bind(&config.group).bind(millis(LEASE)).bind(&key[..]).bind(&config.group))
            .await?
            == 0
        {
            let insert = sql("INSERT INTO mqrun_claims (digest, holder, ends_at) VALUES (?, ?, {now} + ?)");
            let insert = insert.bind(&key[..]).bind(&config.group).bind(millis(LEASE));
            database.run(insert.push(&database.dialect.or_keep("digest"))).await?;
        }
    }
    // Another may have begun at the same moment.
    find_rival(database, config).await
}
