//! Answers what concerns a supervised group, on whichever port it arrives, and lets the rest go on.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::delivery::{DEFAULT_MAX_RETRIES, SendBack, Taken};
use super::heartbeats::members_changed;
use super::queues::{Pull, Queues, pull_response};
use super::{DELIVERY_PROPERTY, Remoting, Reply};
use crate::broker::rocketmq::RETRY_PREFIX;
use crate::broker::rocketmq::wire::{Command, code, status};
use crate::config::StartFrom;
use crate::error::{Error, Result};
use crate::gateway::clients::ConnectionId;
use crate::gateway::program::Program;
use crate::text::from_epoch_millis;

const PULL_HAS_COMMIT: i32 = 1;
const LONGEST_HOLD: Duration = Duration::from_secs(15);
/// How long a pull on a real queue waits for its "nothing new".
const REAL_PULL_HOLD: Duration = Duration::from_secs(1);
const MAX_REAL_PULLS: usize = 1 << 16;
/// A listener that has pulled only real queues for this long will never take a virtual one.
const FIXED_QUEUES_AFTER: Duration = Duration::from_secs(30);

/// What is left to do with a request.
pub(super) enum Next {
    Done,
    /// It is for a name server.
    Lookup,
    /// It is an answer, which shows that this earlier request is for a name server.
    LookupFor(Command),
    PassOn,
    /// It sends back a message that no listener has any more, and is for the broker that stores that.
    SendBack,
    /// This goes to the broker in its place.
    Replace(Command),
}

pub(super) fn success() -> Command {
    Command::new(status::SUCCESS)
}

pub(super) fn refusal(why: impl std::fmt::Display) -> Command {
    Command::new(status::NO_PERMISSION).with_remark(format_args!("mqrun's gateway: {why}"))
}

pub(super) fn members<T: AsRef<str>>(ids: impl IntoIterator<Item = T>) -> Command {
    let ids: Vec<Value> = ids.into_iter().map(|id| id.as_ref().into()).collect();
    success().with_body(json!({"consumerIdList": ids}).to_string())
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
    let retry_topic = |key: &str| Some(request.text(key)?.strip_prefix(RETRY_PREFIX)?.into());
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
        code::OLD_SEND | code::ROUTE => retry_topic("topic"),
        code::LOCK | code::UNLOCK | code::ASSIGNMENT => return in_body("consumerGroup"),
        _ => None,
    })
}

impl Remoting {
    /// On the gateway's own port, which is both a name server and the broker with the virtual queues.
    pub(super) fn answer_at_home(
        &mut self,
        program: &mut Program,
        request: &Command,
        on: ConnectionId,
        now: Instant,
    ) -> Result<Next> {
        let reply = Reply::to(request, on);
        self.heard_at.insert(on, now);
        if request.is_response() {
            return Ok(self.take_answer(program, request, now));
        }
        match (request.code(), group_of(request)?) {
            (code::HEARTBEAT, _) => {
                let id = self.hear(program, request, &body(request)?, on, now)?;
                self.effects.answer(reply, success());
                self.greet(program, &id, on, now);
            }
            (code::ROUTE, Some(group)) => return Ok(self.route(program, request, &group, reply, now)),
            (code::READ_OFFSET | code::COMMIT | code::PULL, Some(group)) => {
                self.serve_virtual_queue(program, request, &group, reply, now)?;
            }
            (code::MEMBERS, Some(group)) => self.members_for_virtual_queues(program, group, reply, now),
            (code::SEND_BACK | code::SEND | code::OLD_SEND, Some(group)) => {
                return self.take_back(request, &group, reply, now);
            }
            (code::MIN_OFFSET, _) => self.effects.answer(reply, success().with("offset", 0)),
            (code::MAX_OFFSET, _) => {
                let (number, client) = (field::<usize>(request, "queueId")?, program.clients.on(on));
                let all = self.queues.values().flat_map(Queues::iter).filter(|queue| queue.number == number);
                let asked_about =
                    all.max_by_key(|queue| (queue.client.as_ref() == client, queue.delivery().is_some()));
                self.effects
                    .answer(reply, success().with("offset", asked_about.map_or(0, |queue| queue.end)));
            }
            (_, Some(group)) => self.serve_group(program, request, &group, reply, now)?,
            (code::UNREGISTER | code::CHECK_FILTER, None) => self.effects.answer(reply, success()),
            (_, None) => return Ok(Next::Lookup),
        }
        Ok(Next::Done)
    }

    /// On a port that stands for a real broker.
    pub(super) fn answer_for_broker(
        &mut self,
        program: &mut Program,
        request: &Command,
        on: ConnectionId,
        now: Instant,
    ) -> Result<Next> {
        let reply = Reply::to(request, on);
        match request.code() {
            _ if request.is_response() => return Ok(Next::PassOn),
            code::HEARTBEAT => {
                let heartbeat = body(request)?;
                let id = self.hear(program, request, &heartbeat, on, now)?;
                return Ok(self.strip_supervised_groups(program, request, heartbeat, (on, &id)));
            }
            code::OFFSET_AT_TIME if let Ok(millis) = request.field("timestamp") => {
                self.note_start(program, request, on, StartFrom::Time(from_epoch_millis(millis)), now);
            }
            _ => {}
        }
        let Some(group) = group_of(request)? else { return Ok(Next::PassOn) };
        if !program.supervises(&group) {
            if let (code::UNREGISTER, Some(id)) = (request.code(), request.text("clientID")) {
                self.note_shutdown(program, id, &group, now);
            }
            return Ok(Next::PassOn);
        }
        match request.code() {
            // The true offset, so that nothing is skipped if the group comes to pass through.
            code::READ_OFFSET => return Ok(Next::PassOn),
            // Of a message that came from this broker, and not through a virtual queue.
            code::SEND_BACK | code::SEND | code::OLD_SEND => return Ok(Next::PassOn),
            code::POP | code::ASSIGNMENT => {
                program.give_up(&group, "it uses POP mode; leave `clientRebalance` on to have it supervised");
                self.review(program, now);
                return Ok(Next::PassOn);
            }
            code::MEMBERS => self.effects.answer(reply, self.members_for_real_queues(program, &group, on)),
            code::COMMIT => self.effects.answer(reply, success()),
            code::PULL | code::LITE_PULL => self.hold_real_pull(program, request, &group, reply, now)?,
            _ => self.serve_group(program, request, &group, reply, now)?,
        }
        Ok(Next::Done)
    }

    /// So many come before the client that no queue is left for it.
    ///
    /// One that starts from a time has it in its own time zone. It gets the real queues until it has asked for that time.
    fn members_for_real_queues(&self, program: &Program, group: &str, on: ConnectionId) -> Command {
        let lacks_start = |id: &&_| {
            program.clients.get(id, group).is_some_and(|one| one.is_listener() && one.lacks_start())
        };
        if let Some(id) = program.clients.asker(on, group).map(|id| &**id).filter(lacks_start) {
            return members([id]);
        }
        let others = (0..self.most_real_queues).map(|number| format!("!mqrun-{number}"));
        members(others.chain(program.clients.members(group).map(|(id, _)| id.to_string())))
    }

    fn note_start(
        &mut self,
        program: &mut Program,
        request: &Command,
        on: ConnectionId,
        start: StartFrom,
        now: Instant,
    ) {
        let (Some(id), Some(topic)) = (program.clients.on(on).cloned(), request.text("topic")) else {
            return;
        };
        for group in program.clients.groups_of(&id, on) {
            let is_other = request.text("consumerGroup").is_some_and(|named| named != group);
            if let Some(client) = program.clients.get_mut(&id, &group)
                && client.lacks_start()
                && client.subscription.topics.contains_key(topic)
                && !is_other
            {
                client.seen_start = Some(start);
                self.effects.send(on, members_changed(&group));
                self.review(program, now);
            }
        }
    }

    fn hold_real_pull(
        &mut self,
        program: &mut Program,
        request: &Command,
        group: &str,
        reply: Reply,
        now: Instant,
    ) -> Result<()> {
        // It has not asked for its time, so the broker has given it an offset, and gives mqrun the same.
        self.note_start(program, request, reply.connection, StartFrom::First, now);
        if let Some(id) = program.clients.on(reply.connection)
            && program
                .clients
                .get(id, group)
                .is_some_and(|one| one.is_listener() && one.since + FIXED_QUEUES_AFTER < now)
            && self.queues.get(group).is_none_or(|queues| queues.iter().next().is_none())
        {
            program.give_up(group, "its allocation strategy takes only fixed queues");
            self.review(program, now);
        }
        if self.delayed.len() >= MAX_REAL_PULLS {
            return Err(Error::failed(format!(
                "the gateway is at its limit of {MAX_REAL_PULLS} waiting pulls"
            )));
        }
        let response = pull_response(status::NOTHING_NEW, field(request, "queueOffset")?);
        self.delayed.push_back((now + REAL_PULL_HOLD, reply, response));
        self.effects.wake_by(now + REAL_PULL_HOLD);
        Ok(())
    }

    fn serve_virtual_queue(
        &mut self,
        program: &mut Program,
        request: &Command,
        group: &str,
        reply: Reply,
        now: Instant,
    ) -> Result<()> {
        let number: usize = field(request, "queueId")?;
        let is_virtual =
            request.text("topic").and_then(|topic| topic.strip_prefix(RETRY_PREFIX)) == Some(group);
        if !is_virtual || !(self.queues.contains_key(group) || program.expects(group, now)) {
            self.effects.answer(reply, refusal("it has no such queue"));
            return Ok(());
        }
        let queues = self.queues.entry(group.into()).or_insert_with(|| Queues::new(group));
        let effects = &mut self.effects;
        match request.code() {
            code::READ_OFFSET => effects.answer(reply, success().with("offset", queues.fresh_offset())),
            code::COMMIT => {
                queues.commit(number, field(request, "commitOffset")?, now, effects);
                effects.answer(reply, success());
            }
            _ => {
                let has_commit = field::<i32>(request, "sysFlag")? & PULL_HAS_COMMIT != 0;
                let pull = Pull {
                    number,
                    offset: field(request, "queueOffset")?,
                    commit: if has_commit { field(request, "commitOffset")? } else { 0 },
                    hold: Duration::from_millis(field(request, "suspendTimeoutMillis")?).min(LONGEST_HOLD),
                    client: program.clients.on(reply.connection).cloned(),
                    reply,
                };
                // The gateway gives no queue that offset, and a client that has not asked starts each one there.
                if pull.offset == 0 && queues.is_taken(&pull) {
                    effects.answer(pull.reply, refusal("it has no such offset"));
                    program.give_up(group, "it keeps its offsets in an `OffsetStore` of its own");
                    self.review(program, now);
                    return Ok(());
                }
                let client = queues.pull(pull, now, effects)?;
                // Sooner than the timer, which counts in milliseconds.
                queues.answer_due(now, effects);
                if let Some(id) = client {
                    program.clients.attach(reply.connection, &id, group);
                    let client = program.clients.get_mut(&id, group);
                    if client.is_some_and(|client| !std::mem::replace(&mut client.has_pulled, true)) {
                        self.review(program, now);
                    }
                }
            }
        }
        Ok(())
    }

    /// A client says that a message has failed by sending it back or, if it is orderly, by sending a copy.
    fn take_back(&mut self, request: &Command, group: &str, reply: Reply, now: Instant) -> Result<Next> {
        let is_copy = request.code() != code::SEND_BACK;
        let (handle, how) = if is_copy {
            let properties = request.text("i").or(request.text("properties")).unwrap_or_default();
            let mut pairs = properties.split('\u{2}').filter_map(|pair| pair.split_once('\u{1}'));
            let mark = pairs.find(|(name, _)| *name == DELIVERY_PROPERTY);
            (mark.and_then(|(_, value)| value.parse().ok()), SendBack::Resent)
        } else {
            // The C++ client tells none, and the broker would then apply its default.
            let max_retries = request.field("maxReconsumeTimes").unwrap_or(DEFAULT_MAX_RETRIES);
            (
                Some(field(request, "offset")?),
                SendBack::Asked { level: field(request, "delayLevel")?, max_retries },
            )
        };
        let taken =
            self.queues.get_mut(group).zip(handle).map(|(queues, handle)| queues.send_back(handle, how, now));
        let response = match taken.unwrap_or(Taken::NotOut) {
            Taken::Yes => success().with("msgId", "0".repeat(32)).with("queueId", 0).with("queueOffset", 0),
            Taken::NotOut if is_copy => {
                refusal("the retry topic of a supervised group takes only a message that its listener has")
            }
            Taken::NotOut => return Ok(Next::SendBack),
            Taken::StillRunning if request.is_from_java() => {
                refusal("the listener still has it, and its order must be kept")
            }
            // After any answer, even an error, other clients go on as if the message were safe.
            Taken::StillRunning => return Ok(Next::Done),
        };
        self.effects.answer(reply, response);
        Ok(Next::Done)
    }

    /// Answers a request that a client may send to any broker of a route.
    fn serve_group(
        &mut self,
        program: &mut Program,
        request: &Command,
        group: &str,
        reply: Reply,
        now: Instant,
    ) -> Result<()> {
        let response = match request.code() {
            code::LOCK => {
                let lock = body(request)?;
                if request.is_from_cpp() {
                    program.give_up(
                        group,
                        "it is orderly, and the C++ client commits such a message while it runs",
                    );
                    self.review(program, now);
                }
                let client = program.clients.get_mut(lock["clientId"].as_str().unwrap_or_default(), group);
                if client.is_some_and(|client| !std::mem::replace(&mut client.has_locked, true)) {
                    self.review(program, now);
                }
                success().with_body(json!({"lockOKMQSet": lock["mqSet"]}).to_string())
            }
            code::UNREGISTER => {
                self.note_shutdown(program, request.text("clientID").unwrap_or_default(), group, now);
                success()
            }
            code::UNLOCK => success(),
            _ => refusal(format_args!("it has no request {} for a virtual queue", request.code())),
        };
        self.effects.answer(reply, response);
        Ok(())
    }
}
