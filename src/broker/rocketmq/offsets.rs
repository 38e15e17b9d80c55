//! A group's stored offsets, and how a new group gets its first ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::group::Group;
use super::member::call::{Answer, Fault, Master, QueueId, Share};
use super::wire::{Command, code, status};
use crate::config::StartFrom;
use crate::message::epoch_millis;

/// A queue that does not exist. Its lock lets one member at a time write first offsets, as the broker
/// can erase one of a group's first commits when they race.
pub(super) fn founding_lock(topic: &Arc<str>, on: &Master) -> QueueId {
    QueueId { topic: topic.clone(), broker: on.name.clone(), number: i32::MAX }
}

impl Group {
    pub(super) async fn commit(&self, to: &Master, queue: &QueueId, offset: i64) -> Answer<()> {
        self.insist(to, self.command(code::COMMIT).about(queue).with("commitOffset", offset)).await.map(drop)
    }

    /// 4.9 answers 0 for a missing offset whatever it is asked, so there a 0 is looked up.
    pub(super) async fn read(&self, to: &Master, queue: &QueueId) -> Answer<Option<i64>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct All {
            offset_table: BTreeMap<String, BTreeMap<String, i64>>,
        }

        let response = self
            .control
            .ask(to, self.command(code::READ_OFFSET).about(queue).with("setZeroIfNotFound", false))
            .await?;
        if response.code() == status::NO_OFFSET {
            return Ok(None);
        }
        let response = response.success()?;
        let offset = response.field("offset")?;
        if offset != 0 || response.is_from_version_5() {
            return Ok(Some(offset));
        }
        let all = self.control.ask(to, Command::new(code::ALL_OFFSETS)).await?;
        if all.code() != status::SUCCESS && self.subscription.config.start_from == StartFrom::First {
            // A hosted broker may keep the list to itself, and 0 is then the answer either way.
            return Ok(Some(0));
        }
        let all = all.success()?.json::<All>()?.offset_table;
        Ok(all
            .get(&format!("{}@{}", queue.topic, self.name))
            .and_then(|of_topic| of_topic.get(&queue.number.to_string()))
            .copied())
    }

    /// Does nothing while another member is at it. The caller reads again either way.
    pub(super) async fn establish(&self, topic: &Arc<str>, shares: &[Share], start: StartFrom) -> Answer<()> {
        let master = |share: &Share| {
            share
                .master()
                .ok_or_else(|| Fault::refused(format_args!("broker {} has no master", share.broker)))
        };
        let masters = shares.iter().map(master).collect::<Answer<Vec<_>>>()?;
        let Some(first) = masters.first() else { return Ok(()) };
        let lock = [founding_lock(topic, first)];
        if self.lock(first, &lock).await?.is_empty() {
            return Ok(());
        }
        let queues = shares
            .iter()
            .zip(&masters)
            .flat_map(|(share, to)| share.queues(topic).map(move |queue| (to, queue)));
        let written = self.write_missing(queues.collect(), start).await;
        written.and(self.unlock(first, &self.subscription.member, &lock).await)
    }

    async fn write_missing(&self, queues: Vec<(&Master, QueueId)>, start: StartFrom) -> Answer<()> {
        let mut missing = Vec::new();
        for (to, queue) in &queues {
            if self.read(to, queue).await?.is_none() {
                missing.push((to, queue));
            }
        }
        // A queue added to an established group has nothing old to skip.
        let start = if missing.len() == queues.len() { start } else { StartFrom::First };
        for (to, queue) in missing {
            let command = match start {
                StartFrom::First => Command::new(code::MIN_OFFSET),
                StartFrom::Last => Command::new(code::MAX_OFFSET),
                StartFrom::Time(time) => {
                    Command::new(code::OFFSET_AT_TIME).with("timestamp", epoch_millis(time))
                }
            };
            let response = self.control.ask(to, command.about(queue)).await?;
            // ACL 2.0 keeps these from a mere subscriber. A pull from 0 is moved up to the first message.
            let is_hidden = response.code() == status::NO_PERMISSION && start == StartFrom::First;
            let offset: i64 = if is_hidden { 0 } else { response.success()?.field("offset")? };
            self.commit(to, queue, offset.max(0)).await?;
        }
        Ok(())
    }
}
