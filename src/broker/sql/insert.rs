//! Stores messages as rows, in the queue's table or the outbox's.

use crate::broker::Sent;
use crate::database::row::portions;
use crate::database::{Database, Statement};
use crate::error::{Error, Result};
use crate::message::Outgoing;

/// What a statement needs beside a message's own bytes.
const OVERHEAD_BYTES: usize = 1 << 10;

/// All go in one transaction, unless the database refuses some for good. `context` starts each error.
pub(crate) async fn store_rows(
    database: &Database,
    messages: &[Outgoing],
    insert: impl Fn(&[Outgoing]) -> Statement,
    context: &str,
) -> Vec<Sent> {
    let together = async |messages: &[Outgoing]| match store(database, messages, &insert).await {
        Ok(Ok(())) => Sent::Confirmed,
        Ok(Err(unconfirmed)) => Sent::Unknown(unconfirmed.within(context)),
        Err(error) => Sent::refused(error.within(context)),
    };
    let sent = together(messages).await;
    if !matches!(sent, Sent::Rejected(_)) || messages.len() == 1 {
        return vec![sent; messages.len()];
    }
    // Only one by one shows which of them it refuses.
    let mut results = Vec::new();
    for message in messages {
        results.push(together(std::slice::from_ref(message)).await);
        if let Some(Sent::Deferred(error) | Sent::Unknown(error)) = results.last().cloned() {
            results.resize(messages.len(), Sent::Deferred(error));
            break;
        }
    }
    results
}

/// The inner result is the commit's.
async fn store(
    database: &Database,
    messages: &[Outgoing],
    insert: &impl Fn(&[Outgoing]) -> Statement,
) -> Result<Result<()>> {
    let mut session = database.begin().await?;
    let largest = database.largest_statement();
    if messages.iter().any(|message| message.content.weight() + OVERHEAD_BYTES > largest) {
        return Err(Error::permanent(format!(
            "it is larger than the database's max_allowed_packet of {largest} bytes"
        )));
    }
    for portion in portions(messages, largest) {
        session.run(insert(portion)).await?;
    }
    Ok(session.commit().await)
}
