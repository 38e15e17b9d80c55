//! Reads queues without being a member.

use std::sync::Arc;

use super::group::Group;
use super::member::call::{Entry, Master, QueueId, Reply};
use crate::broker::admin::Found;
use crate::error::{Error, Result};

const PAGE: (usize, usize) = (32, 4 << 20);

pub(super) type Placed = (Master, QueueId);

/// None if there is no such topic.
pub(super) async fn queues(group: &Group, topic: &Arc<str>) -> Result<Option<Vec<Placed>>> {
    let Some(shares) = group.broker.name_servers.route(topic).await? else { return Ok(None) };
    let mut all = Vec::new();
    for share in shares {
        let master =
            share.master().ok_or_else(|| Error::failed(format!("broker {} has no master", share.broker)))?;
        if share.readable == 0 {
            return Err(Error::failed(format!("broker {} does not permit reading {topic}", share.broker)));
        }
        all.extend(share.queues(topic).map(|queue| (master.clone(), queue)));
    }
    Ok(Some(all))
}

/// The entries from `offset` on, as many as one pull gives, and the offset after them. None at the end.
pub(super) async fn page(reader: &Group, (to, queue): &Placed, mut offset: i64) -> Result<(Vec<Entry>, i64)> {
    loop {
        match reader.pull(to, queue, offset, PAGE, false).await? {
            Reply::Pulled { entries, next, .. } if !entries.is_empty() || next <= offset => {
                return Ok((entries, next));
            }
            Reply::Pulled { next, .. } | Reply::Outside(next) if next > offset => offset = next,
            _ => return Ok((Vec::new(), offset)),
        }
    }
}

pub(super) fn found(queue: &QueueId, entry: &Entry) -> Found {
    Found {
        queue: queue.to_string(),
        place: entry.offset,
        message: entry.message.clone(),
        died_at: None,
        error: None,
    }
}
