//! Carries out a member's calls as requests to the brokers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::member::call::{Answer, Ask, Call, Entry, Fault, Master, QueueId, Reply, Request};
use super::offsets::founding_lock;
use super::wire::{Command, Lane, Listener, code, frames, status};
use super::{RocketMq, java_hash, send};
use crate::broker::Subscription;
use crate::config::{self, StartFrom, Tags};
use crate::message::{Message, epoch_millis, printable};

/// How long the broker may hold a pull. It looks at held ones only every 5 s, hence the wider timeout.
const PULL_HOLD: Duration = Duration::from_secs(10);
const PULL_TIMEOUT: Duration = Duration::from_secs(30);
const CONTROL_TIMEOUT: Duration = Duration::from_secs(8);
const PULL_MAY_WAIT: i32 = 2;
const PULL_HAS_SUBSCRIPTION: i32 = 4;

pub(super) struct Group {
    pub broker: Arc<RocketMq>,
    pub subscription: Subscription,
    pub name: String,
    /// The topic and the retry topic.
    pub topics: [Arc<str>; 2],
    pub control: Lane,
    pub pulls: Lane,
    /// Also the subscription's version: a broker keeps the highest that it has seen.
    pub began: i64,
    said_unchecked: AtomicBool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WireQueue {
    topic: String,
    broker_name: String,
    queue_id: i32,
}

impl From<&QueueId> for WireQueue {
    fn from(id: &QueueId) -> Self {
        Self { topic: id.topic.to_string(), broker_name: id.broker.to_string(), queue_id: id.number }
    }
}

impl From<WireQueue> for QueueId {
    fn from(queue: WireQueue) -> Self {
        Self { topic: queue.topic.into(), broker: queue.broker_name.into(), number: queue.queue_id }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GroupSettings {
    retry_queue_nums: i32,
}

impl Group {
    pub fn new(broker: Arc<RocketMq>, subscription: Subscription, listener: Option<Listener>) -> Self {
        let name = broker.full_name(&subscription.config.group);
        Self {
            topics: [broker.full_name(&subscription.config.topic).into(), format!("%RETRY%{name}").into()],
            control: Lane::new(&broker.config, CONTROL_TIMEOUT, listener),
            pulls: Lane::new(&broker.config, PULL_TIMEOUT, None),
            began: epoch_millis(SystemTime::now()),
            said_unchecked: AtomicBool::new(false),
            broker,
            subscription,
            name,
        }
    }

    /// For looking on, without joining.
    pub fn apart(broker: Arc<RocketMq>, config: config::Consumer) -> Self {
        Self::new(
            broker,
            Subscription { config, member: crate::identity::member_id(), previous: Vec::new() },
            None,
        )
    }

    pub fn command(&self, code: i32) -> Command {
        Command::new(code).with("consumerGroup", &self.name)
    }

    pub async fn insist(&self, to: &Master, command: Command) -> Answer<Command> {
        self.control.ask(to, command).await?.success()
    }

    pub async fn perform(&self, call: &Call) -> Answer {
        let (to, request) = match call {
            Call::Route(topic) => return self.broker.name_servers.route(topic).await.map(Reply::Route),
            Call::Broker { to, request, .. } => (to, request),
        };
        let member = &self.subscription.member;
        match request {
            Request::Join { first } => self.join(to, *first).await?,
            Request::Members => return self.members(to).await.map(Reply::Members),
            Request::Leave => {
                drop(self.insist(to, self.command(code::UNREGISTER).with("clientID", member)).await?)
            }
            Request::Lock(queues) => return self.lock(to, queues).await.map(Reply::Locked),
            Request::Unlock(queues) => self.unlock(to, member, queues).await?,
            Request::Free(queues) => {
                let founding = self.topics.iter().map(|topic| founding_lock(topic, to));
                let queues: Vec<QueueId> = queues.iter().cloned().chain(founding).collect();
                for previous in &self.subscription.previous {
                    self.unlock(to, previous, &queues).await?;
                }
            }
            Request::Establish { topic, shares, start } => self.establish(topic, shares, *start).await?,
            Request::Queue { id, ask, .. } => match ask {
                Ask::Read => return self.read(to, id).await.map(Reply::Offset),
                Ask::Commit(offset) => self.commit(to, id, *offset).await?,
                Ask::Pull { offset, messages, bytes, wait } => {
                    return self.pull(to, id, *offset, (*messages, *bytes), *wait).await;
                }
                Ask::SendBack { entry, level } => self.send_back(to, entry, *level).await?,
            },
        }
        Ok(Reply::Done)
    }

    /// The kind of expression, and the expression.
    fn expression(&self, topic: &str) -> (&'static str, String) {
        let config = &self.subscription.config;
        match &config.filter {
            _ if topic != &*self.topics[0] => ("TAG", "*".into()),
            Some(filter) => ("SQL92", filter.clone()),
            None if config.tags.0.is_empty() => ("TAG", "*".into()),
            None => ("TAG", config.tags.0.iter().map(String::as_str).collect::<Vec<_>>().join(" || ")),
        }
    }

    pub fn subscriptions(&self) -> Value {
        let all_tags = Tags::default();
        let one = |(topic, tags): (&Arc<str>, &Tags)| {
            let ((kind, expression), hashes) =
                (self.expression(topic), tags.0.iter().map(|tag| java_hash(tag)));
            json!({
                "topic": &**topic, "expressionType": kind, "subString": expression, "subVersion": self.began,
                "tagsSet": tags.0, "codeSet": hashes.collect::<Vec<_>>(), "classFilterMode": false,
            })
        };
        self.topics.iter().zip([&self.subscription.config.tags, &all_tags]).map(one).collect()
    }

    async fn join(&self, to: &Master, first: bool) -> Answer<()> {
        // First, so that a member that cannot consume is given no queues.
        self.check_group(to, first).await?;
        if first && self.subscription.config.filter.is_some() {
            self.check_filter(to).await?;
        }
        let from = match self.subscription.config.start_from {
            StartFrom::First => "CONSUME_FROM_FIRST_OFFSET",
            StartFrom::Last => "CONSUME_FROM_LAST_OFFSET",
            StartFrom::Time(_) => "CONSUME_FROM_TIMESTAMP",
        };
        let consumer = json!({
            "groupName": self.name, "consumeType": "CONSUME_PASSIVELY", "messageModel": "CLUSTERING", "consumeFromWhere": from,
            "subscriptionDataSet": self.subscriptions(), "unitMode": false,
        });
        let body = json!({"clientID": self.subscription.member, "consumerDataSet": [consumer], "producerDataSet": []});
        self.insist(to, Command::new(code::HEARTBEAT).with_body(body.to_string())).await.map(drop)
    }

    /// A pull with a filter that does not compile gets every message.
    async fn check_filter(&self, to: &Master) -> Answer<()> {
        let body = json!({"clientId": self.subscription.member, "group": self.name, "subscriptionData": self.subscriptions()[0]});
        let response =
            self.control.ask(to, Command::new(code::CHECK_FILTER).with_body(body.to_string())).await?;
        let why = |fault: Fault| Fault::refused(format_args!("it refuses the filter: {}", fault.text));
        response.success().map(drop).map_err(why)
    }

    /// A heartbeat succeeds even for a group that the broker will not create, and a send-back even
    /// for one with no retry queues.
    async fn check_group(&self, to: &Master, first: bool) -> Answer<()> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Groups {
            subscription_group_table: BTreeMap<String, GroupSettings>,
        }

        let mut response = self.control.ask(to, Command::new(code::GROUP).with("group", &self.name)).await?;
        if response.code() == status::NOT_SUPPORTED && !response.is_from_version_5() {
            // 4.9 can only list every group, which may take megabytes.
            if !first {
                return Ok(());
            }
            response = self.control.ask(to, Command::new(code::ALL_GROUPS)).await?;
        }
        let settings = match response.code() {
            status::SUCCESS if response.is_from_version_5() => Some(response.json::<GroupSettings>()?),
            // A group that is not there yet is made with the defaults, or else its pulls are refused.
            status::SUCCESS => response.json::<Groups>()?.subscription_group_table.remove(&self.name),
            status::NOT_SUPPORTED | status::NO_PERMISSION => {
                if !self.said_unchecked.swap(true, Relaxed) {
                    tracing::info!(
                        "broker {} does not show the group's settings; its retryQueueNums must not be 0",
                        to.name
                    );
                }
                None
            }
            _ => {
                let fault = response.refusal();
                return Err(Fault {
                    text: format!(
                        "it does not have group {}, or will not create it: {}",
                        self.name, fault.text
                    ),
                    ..fault
                });
            }
        };
        self.check_retry_queues(to, settings.map_or(1, |settings| settings.retry_queue_nums)).await
    }

    /// The broker spreads retries over `count` queues, and never widens a retry topic that it has made.
    async fn check_retry_queues(&self, to: &Master, count: i32) -> Answer<()> {
        let (group, topic) = (&self.name, &self.topics[1]);
        let why = match count {
            ..=0 => "the broker would drop its retries and dead letters; set it to 1 with `mqadmin updateSubGroup -q 1`".into(),
            1 => return Ok(()),
            _ => {
                // The feed reports name servers that are down, which is no reason to leave the group.
                let shares = self.broker.name_servers.route(topic).await.ok().flatten().unwrap_or_default();
                if !shares.iter().any(|share| share.broker == to.name && share.readable < count) {
                    return Ok(());
                }
                format!("some retries would go to queues that {topic} lacks; run `mqadmin updateTopic -t {topic} -r {count} -w {count}`")
            }
        };
        Err(Fault::refused(format_args!("group {group} has retryQueueNums {count}, so {why}")))
    }

    pub async fn members(&self, to: &Master) -> Answer<Vec<String>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Members {
            consumer_id_list: Vec<String>,
        }

        let response = self.control.ask(to, self.command(code::MEMBERS)).await?;
        if response.remark().starts_with("no consumer for this group") {
            return Ok(Vec::new());
        }
        Ok(response.success()?.json::<Members>()?.consumer_id_list)
    }

    fn claim(&self, code: i32, member: &str, queues: &[QueueId]) -> Command {
        let queues: Vec<WireQueue> = queues.iter().map(Into::into).collect();
        Command::new(code)
            .with_body(json!({"consumerGroup": self.name, "clientId": member, "mqSet": queues}).to_string())
    }

    pub async fn lock(&self, to: &Master, queues: &[QueueId]) -> Answer<Vec<QueueId>> {
        #[derive(Deserialize)]
        struct Locked {
            #[serde(rename = "lockOKMQSet")]
            queues: Vec<WireQueue>,
        }

        let response =
            self.control.ask(to, self.claim(code::LOCK, &self.subscription.member, queues)).await?.success();
        let why = |fault: Fault| {
            Fault::refused(format_args!(
                "it gives no queue locks, and mqrun consumes nothing without them: {}",
                fault.text
            ))
        };
        Ok(response.map_err(why)?.json::<Locked>()?.queues.into_iter().map(Into::into).collect())
    }

    pub async fn unlock(&self, to: &Master, member: &str, queues: &[QueueId]) -> Answer<()> {
        self.insist(to, self.claim(code::UNLOCK, member, queues)).await.map(drop)
    }

    pub async fn pull(
        &self,
        to: &Master,
        queue: &QueueId,
        offset: i64,
        (messages, bytes): (usize, usize),
        wait: bool,
    ) -> Answer {
        // Members overwrite each other's subscriptions on the broker, so each pull carries its own.
        let (kind, expression) = self.expression(&queue.topic);
        let command =
            self.command(code::PULL).about(queue).with("queueOffset", offset).with("maxMsgNums", messages);
        let command = command
            .with("sysFlag", PULL_HAS_SUBSCRIPTION | if wait { PULL_MAY_WAIT } else { 0 })
            .with("commitOffset", 0);
        let command =
            command.with("suspendTimeoutMillis", PULL_HOLD.as_millis()).with("subVersion", self.began);
        let response =
            self.pulls.ask(to, command.with("expressionType", kind).with("subscription", expression)).await?;
        if response.field::<i64>("offsetDelta").is_ok() {
            return Err(Fault::refused("mqrun cannot read static topics"));
        }
        let (entries, is_whole) = match response.code() {
            status::SUCCESS => frames::decode(response.body(), offset, bytes, &self.broker.prefix)?,
            status::NOTHING_NEW | status::PULL_AGAIN => (Vec::new(), true),
            status::OFFSET_MOVED if response.remark() == "OFFSET_RESET" => {
                return response.field("nextBeginOffset").map(Reply::Reset);
            }
            status::OFFSET_MOVED => return response.field("nextBeginOffset").map(Reply::Outside),
            _ => return Err(response.refusal()),
        };
        let after = entries.last().map_or(offset, |last| last.offset + 1);
        let next = if is_whole { after.max(response.field("nextBeginOffset")?) } else { after };
        if wait && next == offset && response.code() == status::PULL_AGAIN {
            // A replica that stands in for its master can say this at once, and for long.
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        Ok(Reply::Pulled { entries, next, end: response.field("maxOffset")? })
    }

    pub async fn send_back(&self, to: &Master, entry: &Entry, level: i32) -> Answer<()> {
        let command = Command::new(code::SEND_BACK)
            .with("group", &self.name)
            .with("offset", entry.position)
            .with("delayLevel", level);
        let command = command
            .with("originMsgId", entry.message.id())
            .with("originTopic", &self.topics[0])
            .with("unitMode", false);
        // The consumer's `retry.max` decides, and never the broker's.
        let response = self.control.ask(to, command.with("maxReconsumeTimes", i32::MAX)).await?;
        if response.code() == status::SYSTEM_ERROR
            && response.remark().contains("look message by offset failed")
        {
            return self.bury(to, &entry.message).await;
        }
        response.success().map(drop)
    }

    /// Dead-letters a message whose original the broker has deleted, and so cannot copy.
    async fn bury(&self, to: &Master, message: &Message) -> Answer<()> {
        let id = printable(message.id());
        if message.content.defect.is_some() {
            tracing::error!(%id, "the broker has deleted this message, so no copy of it can be made");
            return Ok(());
        }
        let queue = QueueId { topic: self.topics[1].clone(), broker: to.name.clone(), number: 0 };
        let command = send::single(&message.content, &[("RETRY_TOPIC", self.topics[0].to_string())])?;
        // Sent to the retry topic with its retries spent, it goes to the dead letters.
        let command = send::addressed(command, &queue, &message.content).with("j", 1).with("l", 0);
        self.insist(to, command).await?;
        tracing::error!(%id, "dead: the broker has deleted the original, so it cannot be retried");
        Ok(())
    }
}
