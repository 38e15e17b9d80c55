//! Values out of rows, and a message's content in and out of its columns.

use std::time::Duration;

use sqlx::Row as _;
use sqlx::any::AnyRow;

use super::{Dialect, Statement};
use crate::error::{Context, Result};
use crate::message::{Content, Outgoing};
use crate::pace::fitting;
use crate::text::{epoch_millis, from_epoch_millis, printable};

/// What [`bind_content`] supplies. For `due_at` it is the delay, to which the statement adds the time.
pub(crate) const CONTENT_IN: &str = "id, topic, tag, message_keys, properties, sent_at, due_at, body";
/// Well below every database's limit on bound values.
pub(crate) const ROWS_AT_ONCE: usize = 512;
/// Below the smallest `max_allowed_packet` that MySQL has had by default.
const BYTES_AT_ONCE: usize = 2 << 20;

pub(crate) struct Row(pub(super) AnyRow);

impl Row {
    pub fn number(&self, column: usize) -> Result<i64> {
        self.0.try_get(column).context("cannot read a number")
    }

    pub fn bytes(&self, column: usize) -> Result<Option<Vec<u8>>> {
        let as_text =
            |_| Ok::<_, sqlx::Error>(self.0.try_get::<Option<String>, _>(column)?.map(String::into_bytes));
        self.0.try_get(column).or_else(as_text).context("cannot read a value")
    }

    pub fn text(&self, column: usize) -> Result<Option<String>> {
        Ok(self.bytes(column)?.map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    /// Reads [`content_out`] from `first` on. Another program may have written the row, so what is
    /// wrong with it is a defect of that message alone.
    pub fn content(&self, first: usize) -> Result<Content> {
        let (body, sent_at) =
            (self.bytes(first)?.unwrap_or_default(), from_epoch_millis(self.number(first + 1)?));
        let mut content = Content::new(String::new(), Default::default(), body.into(), sent_at);
        let mut texts = [const { None }; TEXTS.len()];
        for (index, text) in texts.iter_mut().enumerate() {
            match self.bytes(first + 2 + index)?.map(String::from_utf8).transpose() {
                Ok(read) => *text = read.filter(|read| !read.is_empty()),
                Err(_) => content.defect = Some(format!("its `{}` is not UTF-8", TEXTS[index])),
            }
        }
        let [id, topic, tag, keys, properties] = texts;
        (content.id, content.topic, content.tag) =
            (id.unwrap_or_default(), topic.unwrap_or_default().into(), tag);
        content.set_keys(&keys.unwrap_or_default());
        match properties.map(|json| serde_json::from_str(&json)) {
            Some(Ok(properties)) => *content.properties_mut() = properties,
            Some(Err(_)) => content.defect = Some("its `properties` are not a JSON object of strings".into()),
            None => {}
        }
        Ok(content)
    }
}

const TEXTS: [&str; 5] = ["id", "topic", "tag", "message_keys", "properties"];

/// The columns that [`Row::content`] reads. SQLite lets any column hold any type.
pub(crate) fn content_out(dialect: Dialect) -> String {
    if dialect != Dialect::Sqlite {
        return format!("body, sent_at, {}", TEXTS.join(", "));
    }
    let texts = TEXTS.map(|column| format!("CAST({column} AS BLOB)")).join(", ");
    format!("CAST(body AS BLOB), CAST(sent_at AS INTEGER), {texts}")
}

pub(crate) fn bind_content(statement: Statement, Outgoing { content, delay, .. }: &Outgoing) -> Statement {
    let keys = Some(content.keys.join(" ")).filter(|keys| !keys.is_empty());
    let properties =
        (!content.properties().is_empty()).then(|| serde_json::json!(content.properties()).to_string());
    let statement = statement.bind(&content.id).bind(&*content.topic).bind(content.tag.clone()).bind(keys);
    statement
        .bind(properties)
        .bind(epoch_millis(content.sent_at))
        .bind(millis(*delay))
        .bind(&content.body[..])
}

/// Splits messages into what one INSERT can hold.
pub(crate) fn portions(
    mut messages: &[Outgoing],
    largest_statement: usize,
) -> impl Iterator<Item = &[Outgoing]> {
    std::iter::from_fn(move || {
        let sizes = messages.iter().take(ROWS_AT_ONCE).map(|message| message.content.weight());
        let count = fitting(sizes, BYTES_AT_ONCE.min(largest_statement / 2)).max(1);
        messages.split_off(..count)
    })
}

pub(crate) fn millis(duration: Duration) -> i64 {
    duration.as_millis() as i64
}

/// An error's text as `last_error` holds it.
pub(crate) fn brief(error: &str) -> String {
    format!("{:.1000}", printable(error))
}
