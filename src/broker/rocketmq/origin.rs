//! Retries and dead letters, and the originals that they are copies of.
//!
//! The broker's copy of a message from a Java batch has only the batch's id and keys, and a message with nearly
//! 32 KiB of properties cannot be copied whole. Both name their original, which is looked up.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::group::Group;
use super::member::call::{Answer, Entry, Master, QueueId};
use super::send;
use super::wire::frames::{self, INCOMPLETE, LARGEST_PROPERTIES, ORIGIN, TRIMMED};
use super::wire::{Command, Stored, code, status};
use crate::message::{Content, Message};
use crate::text::printable;

/// A trimmed copy keeps the properties up to this size.
const SMALL_PROPERTY: usize = 1 << 10;

impl Group {
    /// Where the original is gone, or the server will not show it, a copy keeps its `unique_id` or its defect.
    pub(super) async fn complete(&self, to: &Master, entries: &mut [Entry]) -> Answer<()> {
        let is_doubtful =
            |content: &Content| content.unique_id.is_some() || content.defect.as_deref() == Some(INCOMPLETE);
        let mut lookups = Vec::new();
        for entry in entries.iter_mut().filter(|entry| is_doubtful(&entry.message.content)) {
            lookups.push(self.complete_one(to, &mut entry.message));
        }
        try_join_all(lookups).await.map(drop)
    }

    async fn complete_one(&self, to: &Master, message: &mut Message) -> Answer<()> {
        let Some(position) = message.content.origin.as_deref().and_then(frames::position) else {
            return Ok(());
        };
        let look = Command::new(code::VIEW_MESSAGE)
            .with("topic", self.origin_topic(message))
            .with("offset", position);
        let response = self.pulls.ask(to, look).await?;
        if response.code() == status::BUSY {
            return Err(response.refusal());
        }
        let copy = Arc::make_mut(&mut message.content);
        let is_trimmed = copy.defect.as_deref() == Some(INCOMPLETE);
        let Some(original) = frames::original(&response.body(), &copy.id)? else { return Ok(()) };
        if is_trimmed {
            *copy = Content {
                topic: copy.topic.clone(),
                origin: copy.origin.clone(),
                no_retry: None,
                queue: copy.queue.clone(),
                offset: copy.offset,
                ..original
            };
        } else {
            copy.id = original.id;
            copy.keys = original.keys;
            copy.unique_id = None;
        }
        Ok(())
    }

    /// The request that stores a copy of mqrun's own making, to be found as the original topic's.
    pub(super) fn copy(
        &self,
        message: &Message,
        queue: &QueueId,
        more: &[(&str, String)],
    ) -> Answer<Command> {
        let content = &*message.content;
        let mut more =
            [more, &[("RETRY_TOPIC", self.origin_topic(message)), (frames::WAIT, "false".into())]].concat();
        let is_too_large =
            |content: &Content| frames::properties(content, &[]).len() > LARGEST_PROPERTIES - SMALL_PROPERTY;
        let mut copy = content.clone();
        if copy.origin.is_some() && (is_too_large(&copy) || copy.defect.is_some()) {
            copy.properties_mut().retain(|name, value| name.len() + value.len() <= SMALL_PROPERTY);
            if is_too_large(&copy) {
                copy = Content::new(copy.id, copy.topic, copy.body, copy.sent_at);
            }
            more.push((TRIMMED, "true".into()));
            more.extend(content.origin.clone().map(|origin| (ORIGIN, origin)));
        } else {
            more.extend(content.unique_id.clone().map(|origin| (ORIGIN, origin)));
        }
        Ok(send::addressed(send::single(&copy, &more)?, queue, &copy))
    }

    /// Dead-letters a message with its error, which a send-back has no room for. False if only a send-back will do.
    pub(super) async fn bury_with_error(&self, to: &Master, entry: &Entry, error: &str) -> Answer<bool> {
        let (message, content) = (&entry.message, &*entry.message.content);
        let stored =
            content.stored.as_ref().filter(|_| content.defect.is_none() && content.no_retry.is_none());
        let Some((frame, stored)) = stored.and_then(|frame| Some((frame, Stored::read(frame).ok()?))) else {
            return Ok(false);
        };
        let properties = frames::dead_properties(&stored, entry.position, &self.origin_topic(message), error);
        let Some(properties) = properties.filter(|_| send::fits_in_request(stored.body)) else {
            return Ok(false);
        };
        let copy =
            Command::new(code::SEND).with("f", stored.compression()).with("i", properties).with("m", false);
        let copy =
            send::addressed(copy.with_body(frame.slice_ref(stored.body)), &self.retry_queue(to), content);
        let response =
            self.control.ask(to, self.as_dead(copy.with("h", stored.producers_flag()), message)).await?;
        match response.code() {
            status::SUCCESS => Ok(true),
            status::BUSY => Err(response.refusal()),
            _ => {
                let why = response.refusal().text;
                tracing::warn!(id = %printable(message.id()), "its dead letter will lack the error: {}", printable(&why));
                Ok(false)
            }
        }
    }

    /// Sent to the retry topic with its retries spent, a copy goes to the dead letters. ACL asks for the group in `a`.
    fn as_dead(&self, copy: Command, message: &Message) -> Command {
        copy.with("a", &self.name).with("j", message.attempt()).with("l", 0)
    }

    fn retry_queue(&self, to: &Master) -> QueueId {
        QueueId { topic: self.subscriptions.retry_topic.clone(), broker: to.name.clone(), number: 0 }
    }

    /// Dead-letters a message that the broker cannot copy, for the reason given.
    pub(super) async fn bury(&self, to: &Master, message: &Message, why: &str) -> Answer<()> {
        let id = printable(message.id());
        if message.content.defect.is_some() && message.content.no_retry.is_none() {
            tracing::error!(%id, "{why}, and mqrun has no whole copy of it either");
            return Ok(());
        }
        let command = self.as_dead(self.copy(message, &self.retry_queue(to), &[])?, message);
        self.insist(to, command).await?;
        tracing::error!(%id, "dead: {why}, so it cannot be retried");
        Ok(())
    }
}
