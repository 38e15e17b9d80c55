//! Learns from the brokers what a group consumes, for a command that has only its name.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::member::call::{Master, Share};
use super::wire::heartbeat::{Selector, Settings, SubscriptionData};
use super::wire::{Command, Lane, NameServers, code, status};
use super::{RETRY_PREFIX, full_name, group::WireQueue, member::call::QueueId};
use crate::config;
use crate::error::{Error, Result};

/// The broker waits 10 s for a member that does not answer.
const TIMEOUT: Duration = Duration::from_secs(15);
const MOST_MEMBERS_ASKED: usize = 16;

/// Its names are without the namespace.
#[derive(Default)]
pub(crate) struct Inspection {
    /// None where it is not known what the group takes from the topic, or its members differ.
    pub topics: BTreeMap<String, Option<Selector>>,
    pub is_orderly: bool,
    /// Why some of this is not known.
    gaps: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Connections {
    connection_set: Vec<Connection>,
    subscription_table: BTreeMap<String, SubscriptionData>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Connection {
    client_id: String,
}

struct Inspector {
    lane: Lane,
    prefix: String,
    group: String,
    found: Inspection,
}

pub(crate) async fn inspect(broker: &config::RocketMq, group: &str) -> Result<Inspection> {
    let (prefix, broker) = (broker.prefix(), Arc::new(broker.clone()));
    let group = full_name(&prefix, group);
    // Every broker that the group has used has this topic.
    let shares =
        NameServers::new(&broker).route(&format!("{RETRY_PREFIX}{group}")).await?.unwrap_or_default();
    let masters: Vec<Master> = shares.iter().filter_map(Share::master).collect();
    if masters.is_empty() {
        return Err(Error::failed(
            "no broker knows it; check its name, which in a namespace is `NAMESPACE%GROUP`. A broadcast group is not known either",
        ));
    }
    let mut inspector =
        Inspector { lane: Lane::new(&broker, TIMEOUT), prefix, group, found: Inspection::default() };
    for master in &masters {
        if inspector.found.topics.is_empty() {
            inspector.ask_members(master).await?;
        }
    }
    if inspector.found.topics.is_empty() {
        for master in &masters {
            inspector.read_offsets(master).await?;
        }
    }
    let Inspection { topics, gaps, .. } = &inspector.found;
    if topics.is_empty() {
        return Err(Error::failed(format!("its topics cannot be learnt: {}", gaps.join("; "))));
    }
    Ok(inspector.found)
}

/// The names that have a retry topic, without the namespace. Some of those are no group.
pub(crate) async fn groups(broker: &config::RocketMq) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Topics {
        topic_list: std::collections::BTreeSet<String>,
    }

    let name_servers = NameServers::new(&Arc::new(broker.clone()));
    let listed =
        name_servers.ask(Command::new(code::ALL_TOPICS), |response| response.success()?.json::<Topics>());
    let topics = listed.await.map_err(|fault| Error::from(fault).within("cannot list the groups"))?;
    let start = format!("{RETRY_PREFIX}{}", broker.prefix());
    let names = topics.into_iter().flat_map(|topics| topics.topic_list);
    Ok(names.filter_map(|topic| Some(topic.strip_prefix(&start)?.into())).collect())
}

impl Inspector {
    fn command(&self, code: i32) -> Command {
        Command::new(code).with("consumerGroup", &self.group)
    }

    /// None for the retry topic.
    fn bare(&self, topic: &str) -> Option<String> {
        (!topic.starts_with(RETRY_PREFIX)).then(|| topic.strip_prefix(&self.prefix).unwrap_or(topic).into())
    }

    fn note_gap(&mut self, gap: String) {
        if !self.found.gaps.contains(&gap) {
            self.found.gaps.push(gap);
        }
    }

    fn add(&mut self, subscription: &SubscriptionData) {
        let Some(topic) = self.bare(&subscription.topic) else { return };
        let selector = Some(subscription.selector());
        let known = self.found.topics.entry(topic).or_insert_with(|| selector.clone());
        if *known != selector {
            *known = None;
        }
    }

    async fn ask_members(&mut self, to: &Master) -> Result<()> {
        let response = self.lane.ask(to, self.command(code::CONNECTIONS)).await?;
        if response.code() != status::SUCCESS {
            let gap = match response.code() {
                status::NOT_ONLINE => "no member is running".into(),
                _ => format!("the broker does not list the members: {}", response.refusal().text),
            };
            self.note_gap(gap);
            return Ok(());
        }
        let Connections { connection_set, subscription_table } = response.json()?;
        subscription_table.values().for_each(|subscription| self.add(subscription));

        // The broker's table has only one member's subscriptions, and each Spring listener is a member.
        for Connection { client_id } in connection_set.iter().take(MOST_MEMBERS_ASKED) {
            let question =
                self.command(code::RUNNING_INFO).with("clientId", client_id).with("jstackEnable", false);
            match Settings::read(self.lane.ask(to, question).await?) {
                Ok(settings) => {
                    self.found.is_orderly |= settings.is_orderly == Some(true);
                    for subscription in &settings.subscriptions {
                        self.add(subscription);
                    }
                }
                Err(fault) => self.note_gap(format!("a member did not tell its settings: {}", fault.text)),
            }
        }
        Ok(())
    }

    /// Takes the topics in which the group has offsets.
    async fn read_offsets(&mut self, to: &Master) -> Result<()> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Progress {
            offset_table: BTreeMap<String, Value>,
        }
        match self.lane.ask(to, self.command(code::PROGRESS)).await?.success() {
            Ok(response) => {
                for queue in response.json::<Progress>()?.offset_table.keys() {
                    let queue: QueueId =
                        serde_json::from_str::<WireQueue>(queue).map_err(Error::failed)?.into();
                    self.found.topics.extend(self.bare(&queue.topic).map(|topic| (topic, None)));
                }
            }
            Err(fault) => self.note_gap(format!("the broker does not show the offsets: {}", fault.text)),
        }
        Ok(())
    }
}
