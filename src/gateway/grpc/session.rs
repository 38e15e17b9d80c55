//! Learns a client from its telemetry stream, which is open for as long as it is there, and from its receives.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use tokio::sync::Notify;
use tracing::Instrument;

use super::calls::{Call, REFUSING};
use super::messages::{
    CustomBackoff, ExponentialBackoff, Filter, PUSH_CONSUMER, Publishing, ReceiveRequest, RetryPolicy,
    SQL_FILTER, Settings, Status, TERMINATION, Telemetry, TerminationRequest, code,
};
use super::wire::{self, Writer};
use super::{Client, MOST_THREADS};
use crate::broker::rocketmq::pop::{self, Policy};
use crate::broker::rocketmq::wire::heartbeat::{self, Selector};
use crate::config::StartFrom;
use crate::error::{Error, Result};
use crate::gateway::State;
use crate::gateway::clients::{
    ClientId, ConnectionId, Make, Registration, Role, Subscription, next_connection,
};
use crate::sync::lock;

const MAX_TOPICS: usize = 1024;
const RECEIVE_BATCH: i32 = 64;
/// The least that the real proxy gives.
const POLL_TIMEOUT: Duration = Duration::from_secs(5);
const HIDDEN: &str = "the broker does not show whether the group is FIFO; let mqrun's key read the group, or give the \
                      proxy's address with --rocketmq-grpc";

fn selector(filter: &Filter) -> Selector {
    Selector::parse(filter.kind == SQL_FILTER, &filter.expression)
}

/// What a client is told when no real proxy tells it.
fn own_settings(mut settings: Settings) -> Telemetry {
    let second = Duration::from_secs(1).into();
    if let Some(subscription) = &mut settings.subscription {
        subscription.fifo = Some(false);
        subscription.batch_size = Some(RECEIVE_BATCH);
        subscription.poll_timeout = Some(POLL_TIMEOUT.into());
        settings.retries = RetryPolicy {
            max_attempts: 17,
            exponential: None,
            custom: Some(CustomBackoff { next: vec![second] }),
        };
    } else {
        settings.publishing = Some(Publishing { max_body_size: 4 << 20 });
        let exponential = Some(ExponentialBackoff { initial: second, max: second, multiplier: 1.0 });
        settings.retries = RetryPolicy { max_attempts: 1, exponential, custom: None };
    }
    Telemetry { status: Status::ok(), settings: Some(settings) }
}

fn policy_of(settings: Settings) -> Option<Policy> {
    let RetryPolicy { max_attempts, exponential, custom } = settings.retries;
    let backoff = match exponential {
        Some(one) => pop::exponential(one.initial.into(), one.max.into(), one.multiplier.into()),
        None => custom?.next.into_iter().map(Into::into).collect(),
    };
    Some(Policy { is_fifo: settings.subscription?.fifo?, max_retries: i64::from(max_attempts) - 1, backoff })
}

impl Call {
    pub(super) async fn keep_session(mut self) -> Result<()> {
        let Some((framed, Telemetry { settings, .. })) = self.read().await? else { return Ok(()) };
        let settings =
            settings.ok_or_else(|| Error::failed("its telemetry does not begin with its settings"))?;
        let (gateway, client, stream) = (self.gateway().clone(), self.client.clone(), next_connection());
        let (group, is_supervised) =
            gateway.act(|state, now| state.register(&client, stream, &settings, now));
        let ended = if is_supervised {
            self.supervise(framed, settings, &group).await
        } else {
            lock(&gateway.state).grpc.others.insert(client.clone(), Instant::now());
            match self.connection.proxy.is_known() {
                true => {
                    self.pass_on(framed).await;
                    Ok(())
                }
                false => self.answer_settings(settings, || true).await,
            }
        };
        gateway.act(|state, now| {
            state.program.clients.disconnect(stream, now);
            if !is_supervised {
                state.program.clients.unregister(&client, &group, now);
            }
            if let Some(client) = state.grpc.clients.get_mut(&client) {
                client.doubt_answers(now);
            }
            state.grpc.effects.has_news = true;
        });
        ended
    }

    async fn supervise(&mut self, framed: Bytes, settings: Settings, group: &str) -> Result<()> {
        let (gateway, client) = (self.gateway().clone(), self.client.clone());
        let topics = gateway.act(|state, _| {
            let own = state.program.clients.get(&client, group);
            own.iter().flat_map(|one| one.subscription.topics.keys().cloned()).collect::<Vec<_>>()
        });
        let policy = match pop::policy(&gateway.name_servers, &gateway.brokers, group, &topics).await {
            Ok(Some(policy)) => Ok(policy),
            Ok(None) if self.connection.proxy.is_known() => {
                let Some(told) = self.ask_proxy::<Telemetry>(framed).await else { return Ok(()) };
                self.leave_proxy(&settings).await;
                let refusal = told.status.map(|status| status.message).unwrap_or_default();
                told.settings
                    .and_then(policy_of)
                    .ok_or_else(|| Error::failed(format!("the proxy: {refusal}")))
            }
            Ok(None) => Err(Error::failed(HIDDEN)),
            Err(fault) => Err(fault.into()),
        };
        let policy = policy.inspect_err(|error| self.refuse(code::SERVER_ERROR, error));
        let policy = policy.map_err(|error| error.within(format_args!("group {group:.200}")))?;
        let is_fifo = policy.is_fifo;
        if gateway.act(|state, now| state.adopt(&client, group, policy, now)) {
            crate::tasks::spawn(gateway.clone().watch_for_pop().in_current_span());
        }
        // One that can no longer be supervised opens a new stream, and then passes through.
        let stays = || {
            let passes = gateway.act(|state, now| {
                state.grpc.hear(&client, now);
                state.program.passes(group)
            });
            if passes && is_fifo {
                let why = "it would keep no order if it passed through now, so it gets nothing until its program restarts";
                gateway
                    .problems
                    .report(REFUSING, format_args!("the FIFO client of group {group:.200}: {why}"));
            }
            is_fifo || !passes
        };
        self.answer_settings(settings, stays).await
    }

    /// The proxy has made the client a member, and other instances would take it for one that consumes by POP.
    async fn leave_proxy(&self, settings: &Settings) {
        let mut request = BytesMut::new();
        let group = settings.subscription.as_ref().map(|subscription| subscription.group.clone());
        wire::encode(&TerminationRequest { group }, &mut request);
        if let Err(error) = self.connection.proxy.ask(&self.head, TERMINATION, request.freeze()).await {
            tracing::warn!(
                "other instances may wait for two minutes, as the proxy still lists this client: {error}"
            );
        }
    }

    /// Ends with the stream, or when `stays` says no. That is asked whenever the client's process has shown that it lives.
    async fn answer_settings(&mut self, settings: Settings, stays: impl Fn() -> bool) -> Result<()> {
        let mut pongs = self.connection.pongs.subscribe();
        let Some(mut writer) = Writer::begin(&mut self.respond) else { return Ok(()) };
        writer.send(&own_settings(settings));
        loop {
            tokio::select! {
                read = self.read::<Telemetry>() => match read? {
                    Some((_, Telemetry { settings: Some(settings), .. })) => _ = writer.send(&own_settings(settings)),
                    Some(_) => {}
                    None => break,
                },
                Ok(()) = pongs.changed() => if !stays() { break },
            }
        }
        writer.end();
        Ok(())
    }
}

impl State {
    /// Gives its group, if it has one, and whether it is to be supervised.
    fn register(
        &mut self,
        id: &ClientId,
        stream: ConnectionId,
        settings: &Settings,
        now: Instant,
    ) -> (String, bool) {
        let Some(told) = &settings.subscription else { return Default::default() };
        let program = &mut self.program;
        let group = program.full_name(&told.group.name);
        let is_push = settings.client_type == Some(PUSH_CONSUMER);
        let entries = told.entries.iter().take(MAX_TOPICS);
        let topics: BTreeMap<_, _> =
            entries.map(|one| (program.full_name(&one.topic.name), selector(&one.filter))).collect();
        let role = if is_push { Role::Listener } else { Role::Pull };
        // As POP has it.
        let subscription =
            Subscription { make: Make::Grpc, role, topics, start: Some(StartFrom::LastUnlessRecent) };
        program.clients.connect(stream);
        program.clients.register(id, &group, subscription, now);
        program.clients.attach(stream, id, &group);
        // A client keeps the way to consume that it was first told, and a FIFO one was told that it is not.
        let must_stay = program.clients.get(id, &group).is_some_and(Registration::is_orderly);
        let is_supervised = is_push && (program.expects(&group, now) || must_stay);
        self.remoting.review(program, now);
        (group, is_supervised)
    }

    /// Says whether the watch for POP must be started.
    fn adopt(&mut self, id: &ClientId, group: &str, policy: Policy, now: Instant) -> bool {
        if let Some(registration) = self.program.clients.get_mut(id, group) {
            registration.settings = Some(heartbeat::Settings {
                is_orderly: Some(policy.is_fifo),
                threads: Some(MOST_THREADS),
                batch_size: Some(1),
                max_retries: Some(policy.max_retries),
                backoff: policy.backoff,
                ..heartbeat::Settings::default()
            });
        }
        let concurrency = self.program.concurrency(group);
        self.grpc.others.remove(id);
        self.grpc.clients.entry(id.clone()).or_insert_with(|| Client::new(group, concurrency, now));
        self.remoting.review(&mut self.program, now);
        !std::mem::replace(&mut self.grpc.is_watching, true)
    }

    /// Gives the topic as the broker knows it, and what is notified when a job waits for it. A receive is what tells a
    /// new topic or filter, since a client sends its settings only every five minutes.
    pub(super) fn note_poll(
        &mut self,
        id: &str,
        request: &ReceiveRequest,
        now: Instant,
    ) -> Option<(String, Arc<Notify>)> {
        let name = self.program.full_name(&request.queue.topic.name);
        let client = self.grpc.clients.get_mut(id)?;
        let registration = self.program.clients.get_mut(id, &client.group)?;
        let topics = &mut registration.subscription.topics;
        if topics.len() == MAX_TOPICS && !topics.contains_key(&name) {
            return None;
        }
        let filter = selector(&request.filter);
        let mut is_news = topics.insert(name.clone(), filter.clone()) != Some(filter);
        let arrivals = client.note_poll(&name, now, &mut self.grpc.effects);
        // No message may start before it is known whether others pop the same.
        if self.grpc.pop_members.contains_key(&client.group) && !registration.has_pulled {
            registration.has_pulled = true;
            is_news = true;
        }
        if is_news {
            self.remoting.review(&mut self.program, now);
        }
        Some((name, arrivals))
    }

    pub(super) fn note_termination(&mut self, id: &str, now: Instant) {
        if let Some(client) = self.grpc.clients.get(id) {
            self.program.clients.unregister(id, &client.group, now);
        }
        self.grpc.effects.has_news = true;
    }
}
