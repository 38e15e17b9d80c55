//! Answers what concerns a supervised group, on whichever port it arrives, and lets the rest go on.

use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};

use super::clients::{ClientId, Clients};
use super::listener::DELIVERY_PROPERTY;
use super::peer::{Peer, Reply};
use super::queues::{Pull, SendBack};
use super::{Gateway, State};
use crate::broker::rocketmq::wire::heartbeat::{ConsumerData, Settings};
use crate::broker::rocketmq::wire::{Command, code, status};
use crate::error::{Error, Result};
use crate::sync::lock;

const PULL_HAS_COMMIT: i32 = 1;
const LONGEST_HOLD: Duration = Duration::from_secs(15);

/// What is left to do with a request.
pub(super) enum Next {
    Done,
    /// It is for a name server.
    Lookup,
    PassOn,
    /// This goes to the broker in its place.
    Replace(Command),
}

fn success() -> Command {
    Command::new(status::SUCCESS)
}

fn refusal(why: impl std::fmt::Display) -> Command {
    Command::new(status::NO_PERMISSION).with_remark(format_args!("mqrun's gateway: {why}"))
}

fn field<T: std::str::FromStr>(request: &Command, name: &str) -> Result<T> {
    let missing = |_| Error::failed(format!("its request {} lacks a valid `{name}`", request.code()));
    request.field(name).map_err(missing)
}

fn body(request: &Command) -> Result<Value> {
    let body = request.json::<Value>().ok().filter(Value::is_object);
    body.ok_or_else(|| {
        Error::failed(format!("the body of its request {} is not a JSON object", request.code()))
    })
}

/// The group that a request would consume for, or change.
fn group_of(request: &Command) -> Result<Option<String>> {
    let in_body = |key: &str| Ok(body(request)?[key].as_str().map(Into::into));
    let retry_topic = |key: &str| Some(request.text(key)?.strip_prefix("%RETRY%")?.into());
    Ok(match request.code() {
        code::PULL
        | code::LITE_PULL
        | code::POP
        | code::READ_OFFSET
        | code::COMMIT
        | code::MEMBERS
        | code::UNREGISTER => request.text("consumerGroup").map(Into::into),
        code::SEND_BACK => request.text("group").map(Into::into),
        code::SEND => retry_topic("b"),
        code::OLD_SEND => retry_topic("topic"),
        code::LOCK | code::UNLOCK | code::ASSIGNMENT => return in_body("consumerGroup"),
        code::CHECK_FILTER => return in_body("group"),
        _ => None,
    })
}

impl Gateway {
    /// On the gateway's own port, which is both a name server and the broker with the virtual queues.
    pub(super) fn answer_at_home(&self, request: &Command, peer: &Peer) -> Result<Next> {
        let reply = peer.reply_to(request);
        if request.is_response() {
            // A client that cannot tell is not asked again.
            lock(&self.state)
                .clients
                .learn(request.opaque(), Settings::read(request.clone()).unwrap_or_default());
            self.note_change();
            return Ok(Next::Done);
        }
        match (request.code(), group_of(request)?) {
            (code::HEARTBEAT, _) => {
                let id = self.hear(&body(request)?, peer)?;
                reply.send(success());
                self.greet(&id, peer);
            }
            (code::READ_OFFSET | code::COMMIT | code::PULL | code::LOCK, Some(group))
                if self.supervises_group(&group) =>
            {
                self.serve_queue(request, &group, reply)?
            }
            (_, Some(group)) if self.supervises_group(&group) => self.serve_group(request, &group, reply)?,
            (code::UNREGISTER | code::CHECK_FILTER, _) => reply.send(success()),

            (_, Some(group)) => reply.send(self.refuse_stranger(&group)),
            (_, None) => return Ok(Next::Lookup),
        }
        Ok(Next::Done)
    }

    /// On a port that stands for a real broker.
    pub(super) fn answer_for_broker(&self, request: &Command, peer: &Peer) -> Result<Next> {
        if request.is_response() {
            return Ok(Next::PassOn);
        }
        if request.code() == code::HEARTBEAT {
            let heartbeat = body(request)?;
            self.hear(&heartbeat, peer)?;
            return Ok(self.without_phantoms(request, heartbeat));
        }
        match group_of(request)?.filter(|group| self.supervises_group(group)) {
            Some(group) => self.serve_group(request, &group, peer.reply_to(request)).map(|()| Next::Done),
            None => Ok(Next::PassOn),
        }
    }

    fn refuse_stranger(&self, group: &str) -> Command {
        let why =
            format!("group {group:.200} reads a supervised topic, and the file does not name it for that");
        self.problems.report("the gateway refused a consumer", &why);
        refusal(why)
    }

    fn hear(&self, heartbeat: &Value, peer: &Peer) -> Result<ClientId> {
        let consumers = Option::<Vec<ConsumerData>>::deserialize(&heartbeat["consumerDataSet"]);
        let (Some(id), Ok(consumers)) = (heartbeat["clientID"].as_str(), consumers) else {
            return Err(Error::failed("its heartbeat cannot be read"));
        };
        let (id, State { clients, queues }) = (ClientId::from(id), &mut *lock(&self.state));
        clients.identify(peer.id, &id);
        let reads = |clients: &Clients, index: usize| {
            let subscription = &self.subscriptions[index];
            clients
                .get(&id, &subscription.group)
                .is_some_and(|one| one.data.subscription(&subscription.topic).is_some())
        };
        let before: Vec<usize> =
            (0..self.subscriptions.len()).filter(|index| reads(clients, *index)).collect();
        clients.register(&id, consumers.unwrap_or_default(), heartbeat["withoutSub"] != true);
        // Nothing else tells that a Go consumer has shut down, or that a Java one has unsubscribed.
        queues.note_shutdown(&id, |index| before.contains(&index) && !reads(clients, index), Instant::now());
        queues.identify(peer.id, &id);
        self.note_change();
        Ok(id)
    }

    /// Asks a new listener for its settings, and has it take its queues now and not at its next rebalance.
    fn greet(&self, id: &ClientId, peer: &Peer) {
        let groups: std::collections::BTreeSet<&String> =
            self.subscriptions.iter().map(|one| &one.group).collect();
        for group in groups {
            let question = Command::new(code::RUNNING_INFO).with("consumerGroup", group);
            let question = question.with("clientId", id).with("jstackEnable", false);
            if lock(&self.state).clients.begin_asking(id, group, question.opaque(), Instant::now()) {
                peer.send(question);
                peer.send(Command::new(code::MEMBERS_CHANGED).with("consumerGroup", group).oneway());
            }
        }
    }

    /// A client tells every broker of all its groups. A real broker would give queues to a member that never reads them.
    fn without_phantoms(&self, request: &Command, mut heartbeat: Value) -> Next {
        let is_phantom = |consumer: &Value| {
            let Ok(data) = ConsumerData::deserialize(consumer) else { return false };
            self.supervises_group(&data.group_name)
                || data.subscriptions().any(|one| self.supervises_topic(&one.topic))
        };
        let Some(consumers) =
            heartbeat["consumerDataSet"].as_array_mut().filter(|all| all.iter().any(is_phantom))
        else {
            return Next::PassOn;
        };
        consumers.retain(|consumer| !is_phantom(consumer));
        Next::Replace(request.clone().with_body(heartbeat.to_string()))
    }

    /// Answers a request about a virtual queue.
    fn serve_queue(&self, request: &Command, group: &str, reply: Reply) -> Result<()> {
        let (State { clients, queues }, now) = (&mut *lock(&self.state), Instant::now());
        if request.code() == code::LOCK {
            let lock = body(request)?;
            clients.note_lock(lock["clientId"].as_str().unwrap_or_default(), group);
            reply.send(success().with_body(json!({"lockOKMQSet": lock["mqSet"]}).to_string()));
            return Ok(());
        }
        let (topic, number) =
            (request.text("topic").unwrap_or_default(), field::<usize>(request, "queueId")?);
        let Some(subscription) = self.subscription(group, topic) else {
            reply.send(refusal(format_args!("the file does not give {topic:.200} to group {group}")));
            return Ok(());
        };
        match request.code() {
            code::READ_OFFSET => reply.send(success().with("offset", queues.fresh_offset())),
            code::COMMIT => {
                queues.commit(subscription, number, field(request, "commitOffset")?, now);
                reply.send(success());
            }
            _ => {
                let has_commit = field::<i32>(request, "sysFlag")? & PULL_HAS_COMMIT != 0;
                let connection = reply.peer.id;
                let pull = Pull {
                    subscription,
                    number,
                    offset: field(request, "queueOffset")?,
                    commit: if has_commit { field(request, "commitOffset")? } else { 0 },
                    hold: Duration::from_millis(field(request, "suspendTimeoutMillis")?).min(LONGEST_HOLD),
                    client: clients.on(connection).cloned(),
                    reply,
                };
                let pulled = queues.pull(pull, now)?;
                // Sooner than the timer, which counts in milliseconds.
                queues.answer_overdue(now);
                pulled.client.iter().for_each(|id| clients.identify(connection, id));
                if pulled.is_news {
                    self.note_change();
                }
                if pulled.is_sooner {
                    self.timer.notify_one();
                }
                if pulled.is_free {
                    self.freed.notify_waiters();
                }
            }
        }
        Ok(())
    }

    /// Answers a request that a client may send to any broker of a route.
    fn serve_group(&self, request: &Command, group: &str, reply: Reply) -> Result<()> {
        let State { clients, queues } = &mut *lock(&self.state);
        let is_of_group = |subscription: usize| self.subscriptions[subscription].group == group;
        match request.code() {
            // Each client is the only member that it knows of, and so takes every virtual queue. To one that cannot be
            // told from the others, any answer could take its queues away.
            code::MEMBERS => {
                if let Some(id) = clients.asker(reply.peer.id, group) {
                    reply.send(success().with_body(json!({"consumerIdList": [&**id]}).to_string()));
                }
            }
            code::SEND_BACK => {
                let (offset, level) = (field(request, "offset")?, field(request, "delayLevel")?);
                let send_back =
                    SendBack::Asked { level, max_retries: request.field("maxReconsumeTimes").ok() };
                // After any answer, even an error, the Go client goes on as if the message were safe.
                if queues.send_back(offset, is_of_group, send_back) {
                    reply.send(success());
                }
            }
            code::SEND | code::OLD_SEND => {
                let properties = request.text("i").or(request.text("properties")).unwrap_or_default();
                let mut pairs = properties.split('\u{2}').filter_map(|pair| pair.split_once('\u{1}'));
                let offset = pairs
                    .find(|(name, _)| *name == DELIVERY_PROPERTY)
                    .and_then(|(_, value)| value.parse().ok());
                reply.send(match offset.is_some_and(|offset| queues.send_back(offset, is_of_group, SendBack::Resent)) {
                    true => success().with("msgId", "0".repeat(32)).with("queueId", 0).with("queueOffset", 0),
                    false => refusal("the retry topic of a supervised group takes only a message that its listener has"),
                });
            }
            code::UNREGISTER => {
                let id = request.text("clientID").unwrap_or_default();
                clients.unregister(id, group);
                queues.note_shutdown(id, is_of_group, Instant::now());
                self.note_change();
                reply.send(success());
            }
            code::UNLOCK | code::CHECK_FILTER => reply.send(success()),
            code::POP | code::ASSIGNMENT => {
                reply.send(refusal("it has no POP mode; leave `clientRebalance` on"))
            }
            _ => reply.send(refusal(format_args!(
                "group {group} is supervised, so it may not use the real queues"
            ))),
        }
        Ok(())
    }
}
