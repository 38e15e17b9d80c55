//! How many queues a topic has on each broker, those that are down included. A key's queue is chosen among them all.
//!
//! A route leaves out a broker that has died, and keys would then move. So the layout is remembered, and kept on each
//! broker for senders that start meanwhile: as a note, in the tools' group, under a topic that every broker has and
//! that stays empty, so that no dashboard shows a lag for it. Its text is a line with the version, and then a line of
//! `COUNT NAME` for each broker.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;

use super::member::MOST_NOTE_BYTES;
use super::member::call::{Answer, Fault, Master, Share};
use super::records::{NotePlace, Table};
use super::wire::{Command, Lane, code, status};
use crate::config;
use crate::dedup::key::digest;
use crate::sync::lock;

const VERSION_LINE: &str = "1\n";
const KEPT_UNDER: &str = "SELF_TEST_TOPIC";
/// A frozen broker must not hold up the sends to the others.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) type Layout = BTreeMap<Arc<str>, i32>;

#[derive(Default)]
pub(super) struct Layouts(Mutex<HashMap<String, Layout>>);

impl Layouts {
    pub async fn of(
        &self,
        config: &config::RocketMq,
        lane: &Lane,
        topic: &str,
        shares: &[Share],
    ) -> Answer<Layout> {
        let routed: Layout = shares.iter().map(|share| (share.broker.clone(), share.usable)).collect();
        let remembered = lock(&self.0).get(topic).cloned();
        if remembered.as_ref() == Some(&routed) && config.retired.is_empty() {
            return Ok(routed);
        }
        let masters = shares.iter().filter_map(Share::master).filter(|_| config.group_records);
        let places: Vec<_> = masters.map(|to| place(lane, to, topic)).collect();
        let kept = join_all(places.iter().map(|place| briefly(place.read_bytes()))).await;
        if remembered.is_none()
            && kept.iter().all(|answer| answer.as_ref().is_err_and(Fault::is_passing))
            && let Some(Err(fault)) = kept.first()
        {
            return Err(fault.clone());
        }
        let kept: Vec<Option<Layout>> =
            kept.into_iter().map(|answer| Some(decode(&answer.ok()?.unwrap_or_default()))).collect();

        let mut layout = remembered.unwrap_or_default();
        layout.extend(kept.iter().flatten().flatten().map(|(broker, count)| (broker.clone(), *count)));
        layout.extend(routed);
        for (broker, count) in &mut layout {
            let takes_sends = shares.iter().any(|share| share.broker == *broker && share.writable > 0);
            if !takes_sends && config.retired.iter().any(|retired| **retired == **broker) {
                *count = 0;
            }
        }
        lock(&self.0).insert(topic.into(), layout.clone());

        let text = encode(&layout);
        if layout.len() > 1 && text.len() <= MOST_NOTE_BYTES {
            let outdated = places
                .iter()
                .zip(&kept)
                .filter(|(_, kept)| kept.as_ref().is_some_and(|kept| *kept != layout));
            for written in
                join_all(outdated.map(|(place, _)| briefly(place.write_bytes(text.clone().into())))).await
            {
                if let Err(fault) = written {
                    tracing::debug!("a broker does not keep the layout of {topic}: {}", fault.text);
                }
            }
        }
        Ok(layout)
    }
}

async fn briefly<T>(work: impl Future<Output = Answer<T>>) -> Answer<T> {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| Err(Fault::lost("no broker answers")))
}

fn encode(layout: &Layout) -> String {
    layout
        .iter()
        .fold(VERSION_LINE.into(), |text: String, (broker, count)| format!("{text}{count} {broker}\n"))
}

fn decode(bytes: &[u8]) -> Layout {
    let text = String::from_utf8_lossy(bytes);
    let lines =
        text.strip_prefix(VERSION_LINE).unwrap_or_default().lines().filter_map(|line| line.split_once(' '));
    lines.filter_map(|(count, broker)| Some((broker.into(), count.parse::<u16>().ok()?.into()))).collect()
}

fn place<'a>(lane: &'a Lane, to: Master, topic: &str) -> NotePlace<ToolsTable<'a>> {
    let [a, b, c, ..] = digest(&[topic.as_bytes()]);
    let queue = i32::from_be_bytes([0, a, b, c]) % 1_000_000;
    NotePlace { table: ToolsTable { lane, to }, queue, scope: topic.into(), now: 0 }
}

struct ToolsTable<'a> {
    lane: &'a Lane,
    to: Master,
}

impl ToolsTable<'_> {
    async fn ask(&self, command: Command, number: i32) -> Answer<Command> {
        let command = command.with("consumerGroup", super::TOOLS_GROUP).with("topic", KEPT_UNDER);
        self.lane.ask(&self.to, command.with("queueId", number)).await
    }
}

impl Table for ToolsTable<'_> {
    async fn get(&self, number: i32) -> Answer<i64> {
        let response =
            self.ask(Command::new(code::READ_OFFSET).with("setZeroIfNotFound", false), number).await?;
        if response.code() == status::NO_OFFSET { Ok(0) } else { response.success()?.field("offset") }
    }

    async fn set(&self, number: i32, value: i64) -> Answer<()> {
        self.ask(Command::new(code::COMMIT).with("commitOffset", value), number).await?.success().map(drop)
    }
}
