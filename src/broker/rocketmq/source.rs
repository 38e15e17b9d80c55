//! Drives a member: makes its calls, brings back the answers, and reports what goes wrong.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::{Notify, watch};
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::RocketMq;
use super::group::{Group, WireQueue};
use super::member::Member;
use super::member::call::{Answer, Ask, Call, FaultKind, Reply, Request};
use super::peers::Listing;
use super::wire::{Command, code, json, status};
use crate::broker::{CloseResult, Event, Source, SourceStatus, Subscription, Update};
use crate::config::Order;
use crate::problems::{Problems, Warnings};
use crate::sync::lock;
use crate::text::printable;

pub(super) struct RocketSource {
    group: Group,
    member: Mutex<Member>,
    arrivals: Notify,
    /// Asks for a poll.
    stir: Notify,
    problems: Problems,
    warnings: Warnings,
    has_topic: AtomicBool,
    listing: watch::Sender<Listing>,
    done: CancellationToken,
}

impl RocketSource {
    pub fn start(broker: Arc<RocketMq>, subscription: Subscription) -> Arc<Self> {
        let source = Arc::new_cyclic(|source: &Weak<Self>| {
            let (source, span) = (source.clone(), tracing::Span::current());
            let listener = move |request: &Command| match source.upgrade() {
                Some(source) => span.in_scope(|| source.listen(request)),
                None => Command::new(status::NOT_SUPPORTED),
            };
            let group = Group::new(broker, subscription, Some(Arc::new(listener)));
            let Subscription { member, config, previous, .. } = &group.subscription;
            let member = Member::new(
                member.clone(),
                config.clone(),
                group.topics.clone(),
                !previous.is_empty(),
                Instant::now(),
            );
            let (arrivals, stir, problems, warnings, has_topic, listing, done) = Default::default();
            Self {
                group,
                member: Mutex::new(member),
                arrivals,
                stir,
                problems,
                warnings,
                has_topic,
                listing,
                done,
            }
        });
        let task = source.clone();
        let drive = async move {
            tokio::select! {
                () = task.done.cancelled() => {}
                () = task.drive() => {}
                () = task.group.compare_members(task.listing.subscribe(), &task.warnings) => {}
            }
            task.group.control.close();
            task.group.pulls.close();
            task.done.cancel();
        };
        tokio::spawn(drive.in_current_span());
        source
    }

    async fn drive(&self) {
        let mut pending = FuturesUnordered::new();
        while let Some((calls, wake)) = self.poll() {
            pending.extend(calls.into_iter().map(|call| async { (self.group.perform(&call).await, call) }));
            let mut answered = tokio::select! {
                Some(answered) = pending.next() => Some(answered),
                () = self.stir.notified() => None,
                () = sleep_until(wake.into()) => None,
            };
            while let Some((answer, call)) = answered {
                self.report(&call, &answer);
                lock(&self.member).answer(call, answer, Instant::now());
                answered = pending.next().now_or_never().flatten();
            }
        }
    }

    /// None once the member has left.
    fn poll(&self) -> Option<(Vec<Call>, Instant)> {
        let (mut member, now) = (lock(&self.member), Instant::now());
        let polled = member.poll(now);
        if member.has_events() {
            self.arrivals.notify_one();
        }
        match member.starved(now) {
            Some(queue) => self.problems.report(
                "taking queues",
                format_args!("another member has kept {queue} locked for over a minute"),
            ),
            None => self.problems.clear("taking queues"),
        }
        (!member.has_left()).then_some(polled)
    }

    fn report(&self, call: &Call, answer: &Answer) {
        if let (Call::Broker { to, .. }, Ok(Reply::Members(members))) = (call, answer) {
            self.listing.send_replace(Some((to.clone(), members.clone())));
        }
        let (to, request) = match call {
            Call::Route(topic) => return self.report_route(topic, answer),
            Call::Broker { to, request, .. } => (&to.name, request),
        };
        if answer.is_ok() && self.problems.is_empty() {
            return;
        }
        let subject = match request {
            Request::Join { .. } | Request::Leave => format!("joining on {to}"),
            Request::Members => format!("listing members on {to}"),
            Request::Lock(_) | Request::Unlock(_) | Request::Free(_) => format!("locking on {to}"),
            Request::Establish { topic, .. } => format!("writing the first offsets of {topic}"),
            Request::Queue { id, ask: Ask::Read, .. } => format!("reading offsets of {} on {to}", id.topic),
            Request::Queue { id, ask: Ask::Commit(..), .. } => format!("committing {} on {to}", id.topic),
            Request::Queue { id, ask: Ask::Pull { .. }, .. } => format!("pulling {} from {to}", id.topic),
            Request::Queue { ask: Ask::SendBack { .. }, .. } => format!("sending back to {to}"),
        };
        match answer {
            Err(fault) if fault.kind == FaultKind::Lost => {
                self.problems.report(&format!("broker {to}"), &fault.text)
            }
            Err(fault) => self.problems.report(&subject, &fault.text),
            Ok(_) => {
                [subject, format!("broker {to}")].iter().for_each(|subject| self.problems.clear(subject))
            }
        }
    }

    /// The retry topic does not exist until it is needed, so only the topic's own route is news.
    fn report_route(&self, topic: &str, answer: &Answer) {
        if topic != &*self.group.topics[0] {
            return;
        }
        if let Ok(Reply::Route(shares)) = answer {
            self.has_topic.store(shares.is_some(), Relaxed);
            for share in shares.iter().flatten().filter(|share| (1..share.writable).contains(&share.readable))
            {
                self.warnings.report(format_args!(
            "on broker {}, {topic} has {} write queues and only {} read queues, so nobody gets what is sent to the \
             others; make the numbers equal with `mqadmin updateTopic`",
            share.broker, share.writable, share.readable
        ));
            }
        }
        let problem = match answer {
            Err(fault) => Some(format!("no name server gives its route: {}", fault.text)),
            Ok(Reply::Route(Some(shares))) => shares.iter().find_map(|share| match share.address {
                _ if share.readable == 0 => {
                    Some(format!("broker {} does not permit reading it", share.broker))
                }
                None => Some(format!(
                    "broker {} has no master, and a replica cannot hand queues over",
                    share.broker
                )),
                Some(_) => None,
            }),
            Ok(_) => Some("it does not exist, or none of its brokers is up".into()),
        };
        let subject = format!("topic {topic}");
        problem
            .map_or_else(|| self.problems.clear(&subject), |problem| self.problems.report(&subject, problem));
    }

    fn lack_of_notes(&self) -> Option<String> {
        let peer = || Some(format!("member {} reads none", printable(lock(&self.member).older_peer()?)));
        let why = match self.group.broker.config.group_records {
            true => self.group.records.refusal().or_else(peer)?,
            false => "`group_records` is false".into(),
        };
        let cost = match self.group.subscription.config.order {
            Order::None => "a message that is cut off or given back can spend a retry",
            Order::Queue => "a failing message's attempts are counted anew by each owner",
            Order::Key(_) => "a hand-over repeats what was finished behind an unfinished message",
        };
        Some(format!("no hand-over notes, as {why}; so {cost}"))
    }

    /// Answers what a broker asks of this member.
    fn listen(&self, request: &Command) -> Command {
        match request.code() {
            code::MEMBERS_CHANGED => lock(&self.member).notice(Instant::now()),
            code::RESET_OFFSETS => {
                if let Err(error) = self.reset(&request.body()) {
                    tracing::error!("ignored an offset reset that cannot be read: {error}");
                }
            }
            code::RUNNING_INFO => return Command::new(status::SUCCESS).with_body(self.running_info()),
            _ => return Command::new(status::NOT_SUPPORTED),
        }
        self.stir.notify_one();
        Command::new(status::SUCCESS)
    }

    fn reset(&self, body: &[u8]) -> serde_json::Result<()> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Reset {
            offset_table: BTreeMap<String, i64>,
        }

        for (queue, offset) in json::read::<Reset>(body)?.offset_table {
            lock(&self.member).reset(&serde_json::from_str::<WireQueue>(&queue)?.into(), offset.max(0));
        }
        Ok(())
    }

    /// For `mqadmin consumerStatus`. The table's keys are objects, as the Java side writes them.
    fn running_info(&self) -> String {
        let (member, config) = (lock(&self.member), &self.group.subscription.config);
        let row = |(id, offset, _)| {
            format!("{}:{}", json!(WireQueue::from(id)), json!({"commitOffset": offset, "locked": true}))
        };
        let table = member.status(Instant::now()).map(row).collect::<Vec<_>>().join(",");
        let properties = json!({
            "PROP_CLIENT_VERSION": concat!("mqrun ", env!("CARGO_PKG_VERSION")),
            "PROP_CONSUME_TYPE": "CONSUME_PASSIVELY",
            "PROP_CONSUMEORDERLY": config.keeps_order().to_string(),
            "PROP_CONSUMER_START_TIMESTAMP": self.group.began.to_string(),
            "PROP_THREADPOOL_CORE_SIZE": config.concurrency.to_string(),
            "consumerGroup": self.group.name,
        });
        format!(
            r#"{{"properties":{properties},"subscriptionSet":{},"mqTable":{{{table}}}}}"#,
            self.group.subscriptions()
        )
    }
}

impl Source for RocketSource {
    fn exchange(&self, updates: &mut Vec<Update>, events: &mut Vec<Event>) {
        if lock(&self.member).exchange(updates, events) {
            self.stir.notify_one();
        }
    }

    fn takeovers(&self) -> u64 {
        lock(&self.member).takeovers()
    }

    fn has_topic(&self) -> bool {
        self.has_topic.load(Relaxed)
    }

    fn news(&self) -> &Notify {
        &self.arrivals
    }

    fn set_leaving(&self, is_leaving: bool) {
        if is_leaving {
            lock(&self.member).leave()
        } else {
            lock(&self.member).stay(Instant::now())
        }
        self.stir.notify_one();
    }

    fn close(&self) -> BoxFuture<'_, CloseResult> {
        async {
            lock(&self.member).close();
            self.stir.notify_one();
            let unsettled = || {
                lock(&self.member)
                    .unsettled()
                    .map(|queue| format!("the last offset of {queue} is not stored"))
            };
            CloseResult::after(&self.done, &self.problems, unsettled).await
        }
        .boxed()
    }

    fn status(&self) -> BoxFuture<'_, SourceStatus> {
        let queues = lock(&self.member).status(Instant::now()).map(|(.., status)| status).collect();
        std::future::ready(SourceStatus {
            queues,
            problems: self.problems.list(),
            warnings: self.warnings.list(),
            degraded: Vec::from_iter(self.lack_of_notes()),
        })
        .boxed()
    }
}
