//! `mqrun find`.

use serde_json::json;

use super::admin::{Target, describe, fields_of};
use super::say;
use crate::broker::admin::{Located, Standing, Wanted};
use crate::config::{Kind, Loader};
use crate::error::{Error, Result};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("wanted").required(true))]
pub(super) struct Options {
    #[command(flatten)]
    target: Target,
    /// One of its keys, such as an order's number
    #[arg(long, group = "wanted", value_parser = word)]
    key: Option<String>,
    /// Its id, as the log and `mqrun send` show it
    #[arg(long, group = "wanted", value_parser = word)]
    id: Option<String>,
}

fn word(text: &str) -> Result<String, &'static str> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(Into::into).ok_or("it is empty")
}

pub(super) fn run(loader: &Loader, Options { target, key, id }: &Options) -> Result<()> {
    let wanted = key.clone().map_or_else(|| Wanted::Id(id.clone().unwrap_or_default()), Wanted::Key);
    let (kind, mut all) = target
        .with_admin(loader, async |opened| Ok((opened.config.kind, opened.admin.find(&wanted).await?)))?;
    if all.is_empty() {
        return Err(Error::failed(format!("found no such message; {}", what_cannot_be_seen(kind))));
    }
    all.sort_by_key(|located| (located.found.message.sent_at(), located.found.place));
    for Located { standing, found } in &all {
        if target.json {
            let mut fields = fields_of(found);
            fields["state"] = json!(standing);
            say(fields)?;
        } else {
            say(format_args!("{}: {}", in_words(*standing), describe(found)))?;
        }
    }
    if kind == Kind::RabbitMq && !target.json { say(what_cannot_be_seen(kind)) } else { Ok(()) }
}

fn in_words(standing: Standing) -> &'static str {
    match standing {
        Standing::Waiting => "waiting",
        Standing::Passed => "passed",
        Standing::Filtered => "filtered out by `tags`",
        Standing::Retry => "in retry",
        Standing::Dead => "dead",
    }
}

fn what_cannot_be_seen(kind: Kind) -> &'static str {
    match kind {
        Kind::RocketMq => {
            "it was never sent, the broker has deleted it, or the broker's `messageIndexEnable` is off"
        }
        Kind::RabbitMq => {
            "on RabbitMQ only dead letters can be searched, so others may be waiting, in retry or passed"
        }
        Kind::Sql => "it has passed, as this broker forgets a message once it is done, or it was never sent",
    }
}
