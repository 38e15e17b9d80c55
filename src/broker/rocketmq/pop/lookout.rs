//! Finds a group's members that consume by POP.
//!
//! A proxy that is part of its broker lists them as members. One that runs apart tells only the other proxies, through a
//! topic. Where that cannot be read, they show by offsets that move while the group has no member.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime};

use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

use crate::broker::rocketmq::TOOLS_GROUP;
use crate::broker::rocketmq::member::call::{Answer, Fault, Master, QueueId, Share};
use crate::broker::rocketmq::wire::{Command, Lane, NameServers, code, frames, status};
use crate::text::{epoch_millis, printable};

const HEARTBEATS: &str = "DefaultHeartBeatSyncerTopic";
/// A client sends one every 10 s.
const SILENT_AFTER: Duration = Duration::from_secs(35);
/// A proxy sends them from several threads, so a leave can overtake its client's last heartbeat.
const OVERTAKES_MILLIS: i64 = 2000;
const ROUTE_EVERY: Duration = Duration::from_secs(10);
const ASK_EVERY: Duration = Duration::from_secs(2);
const PULL_HAS_SUBSCRIPTION: i32 = 4;

pub(crate) struct Lookout<'a> {
    name_servers: &'a NameServers,
    lane: &'a Lane,
    /// The queues of the heartbeats that can be read, each with the next offset.
    cursors: BTreeMap<QueueId, (Master, i64)>,
    routed_at: Option<Instant>,
    /// The latest of each group and client.
    heard: BTreeMap<(String, String), Heard>,
    groups: BTreeMap<String, Seen>,
    /// The brokers that have not answered, by name. They are left out until the next route, and the others still show.
    silent: BTreeMap<Arc<str>, Fault>,
}

struct Heard {
    /// By the broker's clock. They are not read in order.
    at: i64,
    is_member: bool,
    counts_until: Instant,
}

/// What a group's own brokers have shown.
#[derive(Default)]
struct Seen {
    asked_at: Option<Instant>,
    listed: Vec<String>,
    /// The sum of its offsets, while it has no member.
    offsets: Option<i64>,
    moved_at: Option<Instant>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Heartbeat {
    heartbeat_type: String,
    client_id: String,
    group: String,
    /// JSON.
    #[serde(default)]
    channel_data: String,
}

impl Heartbeat {
    /// A proxy tells of those clients too, and mqrun may be one.
    fn is_of_remoting(&self) -> bool {
        serde_json::from_str::<Value>(&self.channel_data).is_ok_and(|channel| channel["type"] == "REMOTING")
    }
}

/// Theirs are `HOST@PID@NUMBER@TIME`, or in C++ `HOST@PID#NUMBER_TIME`.
fn is_of_grpc(id: &str) -> bool {
    static FORM: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("^[^@]*@[0-9]+(@[0-9]+@[^@]*|#[0-9]+_[0-9]+)$").expect("it is valid"));
    FORM.is_match(id)
}

impl<'a> Lookout<'a> {
    pub fn new(name_servers: &'a NameServers, lane: &'a Lane) -> Self {
        Self {
            name_servers,
            lane,
            cursors: BTreeMap::new(),
            routed_at: None,
            heard: BTreeMap::new(),
            groups: BTreeMap::new(),
            silent: BTreeMap::new(),
        }
    }

    /// Why it may not see every member.
    pub fn fault(&self) -> Option<&Fault> {
        self.silent.values().next()
    }

    /// None if the broker is silent.
    async fn ask(&mut self, to: &Master, command: Command) -> Option<Command> {
        if self.silent.contains_key(&to.name) {
            return None;
        }
        self.lane.ask(to, command).await.map_err(|fault| self.silent.insert(to.name.clone(), fault)).ok()
    }

    async fn queues(&self, topic: &str) -> Answer<Vec<(Master, QueueId)>> {
        let (shares, topic) = (self.name_servers.route(topic).await?.unwrap_or_default(), Arc::from(topic));
        let of_share = |share: &Share| {
            Some(std::iter::repeat(share.master()?).zip(share.queues(&topic).collect::<Vec<_>>()))
        };
        Ok(shares.iter().filter_map(of_share).flatten().collect())
    }

    pub async fn read_heartbeats(&mut self) -> Answer<()> {
        if self.routed_at.is_none_or(|at| at.elapsed() > ROUTE_EVERY) {
            self.silent.clear();
            self.groups.retain(|_, seen| seen.asked_at.is_some_and(|at| at.elapsed() < SILENT_AFTER));
            let mut cursors = BTreeMap::new();
            for (to, queue) in self.queues(HEARTBEATS).await? {
                let offset = match self.cursors.get(&queue) {
                    Some((_, offset)) => Some(*offset),
                    None => self.first_offset(&to, &queue).await?,
                };
                cursors.extend(offset.map(|offset| (queue, (to, offset))));
            }
            self.cursors = cursors;
            self.routed_at = Some(Instant::now());
        }
        for (queue, (to, mut offset)) in self.cursors.clone() {
            while let Some(next) = self.read_from(&to, &queue, offset).await? {
                offset = next;
                self.cursors.insert(queue.clone(), (to.clone(), offset));
            }
        }
        self.heard.retain(|_, heard| Instant::now() < heard.counts_until);
        Ok(())
    }

    /// None if the broker does not let it be read.
    async fn first_offset(&mut self, to: &Master, queue: &QueueId) -> Answer<Option<i64>> {
        let since = epoch_millis(SystemTime::now() - SILENT_AFTER);
        let command = Command::new(code::OFFSET_AT_TIME).with("timestamp", since).about(queue);
        let response = self.ask(to, command).await.and_then(|response| response.success().ok());
        response.map(|response| response.field("offset")).transpose()
    }

    /// Gives the next offset, unless that is this one.
    async fn read_from(&mut self, to: &Master, queue: &QueueId, offset: i64) -> Answer<Option<i64>> {
        let pull = Command::new(code::PULL)
            .with("consumerGroup", TOOLS_GROUP)
            .about(queue)
            .with("queueOffset", offset);
        let pull = pull
            .with("maxMsgNums", frames::USUAL_PULL)
            .with("sysFlag", PULL_HAS_SUBSCRIPTION)
            .with("commitOffset", 0);
        let pull = pull
            .with("suspendTimeoutMillis", 0)
            .with("subVersion", 0)
            .with("expressionType", "TAG")
            .with("subscription", "*");
        let Some(response) = self.ask(to, pull).await else { return Ok(None) };
        let Ok(next) = response.field::<i64>("nextBeginOffset") else {
            self.cursors.remove(queue);
            return Ok(None);
        };
        if response.code() == status::SUCCESS {
            for entry in frames::decode(response.body(), offset, usize::MAX, "", &queue.topic)?.0 {
                if let Ok(heartbeat) = entry.message.json::<Heartbeat>()
                    && !heartbeat.is_of_remoting()
                {
                    self.hear(heartbeat, entry.stored_at);
                }
            }
        }
        Ok((next != offset).then_some(next))
    }

    fn hear(&mut self, heartbeat: Heartbeat, stored_at: i64) {
        let is_member = heartbeat.heartbeat_type == "REGISTER";
        let at = if is_member { stored_at } else { stored_at + OVERTAKES_MILLIS };
        let age = Duration::from_millis((epoch_millis(SystemTime::now()) - stored_at).max(0) as u64);
        let client = (heartbeat.group, heartbeat.client_id);
        if self.heard.get(&client).is_none_or(|known| known.at <= at) {
            let counts_until = Instant::now() + SILENT_AFTER.saturating_sub(age);
            self.heard.insert(client, Heard { at, is_member, counts_until });
        }
    }

    /// Says why mqrun must not consume, if the group has such a member. `own` are the clients behind this gateway.
    pub async fn pop_members(
        &mut self,
        group: &str,
        topics: &BTreeSet<String>,
        own: &BTreeSet<String>,
    ) -> Answer<Option<String>> {
        if self.groups.get(group).and_then(|seen| seen.asked_at).is_none_or(|at| at.elapsed() > ASK_EVERY) {
            self.ask_brokers(group, topics).await?;
        }
        let seen = &self.groups[group];
        let heard = self.heard.iter().filter(|((of, _), heard)| of == group && heard.is_member);
        let heard = heard.map(|((_, id), _)| id);
        let why = match heard.chain(&seen.listed).find(|id| !own.contains(*id)) {
            Some(id) => format!("the client {:.200} consumes by POP", printable(id)),
            None if seen.moved_at.is_some_and(|at| at.elapsed() < SILENT_AFTER) => {
                "a client that consumes by POP moves its offsets".into()
            }
            None => return Ok(None),
        };
        Ok(Some(format!(
            "{why}, so mqrun would run its messages a second time; it goes on when all such clients have stopped"
        )))
    }

    async fn ask_brokers(&mut self, group: &str, topics: &BTreeSet<String>) -> Answer<()> {
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Members {
            consumer_id_list: Vec<String>,
        }
        let mut queues = Vec::new();
        for topic in topics {
            queues.extend(self.queues(topic).await?);
        }
        let mut members = Members::default();
        for (to, _) in &queues {
            let command = Command::new(code::MEMBERS).with("consumerGroup", group);
            let Some(response) = self.ask(to, command).await else { continue };
            // A group with no member is an error to the broker.
            members =
                response.success().ok().map(|response| response.json()).transpose()?.unwrap_or_default();
            break;
        }
        if let Some(fault) =
            self.fault().filter(|_| queues.iter().all(|(to, _)| self.silent.contains_key(&to.name)))
        {
            return Err(fault.clone());
        }
        let has_no_other_sign = self.cursors.is_empty() && members.consumer_id_list.is_empty();
        let mut offsets = (has_no_other_sign && !queues.is_empty()).then_some(0);
        for (to, queue) in &queues {
            let Some(sum) = offsets else { break };
            let command = Command::new(code::READ_OFFSET).with("consumerGroup", group).about(queue);
            offsets = self.ask(to, command).await.map(|response| sum + response.field("offset").unwrap_or(0));
        }
        let seen = self.groups.entry(group.into()).or_default();
        if seen.offsets.zip(offsets).is_some_and(|(before, now)| before < now) {
            seen.moved_at = Some(Instant::now());
        }
        seen.offsets = offsets;
        seen.listed = members.consumer_id_list.into_iter().filter(|id| is_of_grpc(id)).collect();
        seen.asked_at = Some(Instant::now());
        Ok(())
    }
}
