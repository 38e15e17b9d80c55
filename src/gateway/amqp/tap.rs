//! The program's consumers of one queue, as that queue's consumer in mqrun sees them.

use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::channel::Channel;
use super::consumer::Consumer;
use super::queues::Kind;
use super::{Proxy, State};
use crate::broker::{Relayed, Tap, TapStatus};
use crate::handler::{Attempt, Handler};
use crate::message::Message;
use crate::sync::lock;

#[derive(Clone)]
pub(super) struct QueueTap {
    pub proxy: Arc<Proxy>,
    pub queue: Arc<str>,
    pub news: Arc<Notify>,
}

impl QueueTap {
    fn consumers<'a>(&'a self, state: &'a State) -> impl Iterator<Item = (&'a Channel, &'a Consumer)> {
        let all =
            state.channels().flat_map(|channel| channel.consumers.values().map(move |one| (channel, one)));
        all.filter(|(_, consumer)| consumer.queue == self.queue && consumer.is_supervised(&state.queues))
    }
}

impl Tap for QueueTap {
    fn set_open(&self, is_open: bool) {
        self.proxy.act(|state, now| {
            let queue = state.queues.get(&self.queue);
            queue.is_open = is_open;
            queue.limiter.stop_waiting(now);
            queue.touch();
            state.queues.needs_look = true;
        });
    }

    fn take_news(&self) -> Option<Relayed> {
        let state = &mut *lock(&self.proxy.state);
        let queue = Some(state.queues.get(&self.queue)).filter(|queue| queue.has_news)?;
        queue.has_news = false;
        let mut news = Relayed {
            ended: std::mem::take(&mut queue.ended),
            running: queue.running.len(),
            oldest: queue.running.values().next().cloned(),
            is_flowing: queue.is_open,
            rate_wait: queue.limiter.waited(Instant::now()),
        };
        news.is_flowing = news.is_flowing || self.consumers(state).any(|(_, consumer)| consumer.is_flowing());
        Some(news)
    }

    fn changed(&self) -> BoxFuture<'_, ()> {
        self.news.notified().boxed()
    }

    fn status(&self) -> TapStatus {
        let state = &*lock(&self.proxy.state);
        let mut status = TapStatus { is_confirmed: true, ..TapStatus::default() };
        for (channel, consumer) in self.consumers(state) {
            let subscription = consumer.subscription.as_ref();
            status.consumers += 1;
            status.subscribed += usize::from(subscription.is_some_and(|own| own.asked_at.is_none()));
            status.window += subscription.map_or(0, |own| own.prefetch.into());
            status.unacked += consumer.running + consumer.held.len();
            status.is_confirmed &=
                !channel.awaits_answer() && (consumer.running > 0 || consumer.withheld == 0);
        }
        status
    }
}

impl Handler for QueueTap {
    /// Its source gives the dispatcher no message.
    fn attempt<'a>(&'a self, _: usize, _: &'a [Message], _: &'a CancellationToken) -> BoxFuture<'a, Attempt> {
        std::future::ready(Attempt::Missed).boxed()
    }

    fn tap(&self) -> Option<Arc<dyn Tap>> {
        Some(Arc::new(self.clone()))
    }

    fn can_be_interrupted(&self) -> bool {
        false
    }

    fn may_have_queued(&self) -> bool {
        let state = &*lock(&self.proxy.state);
        self.consumers(state).any(|(_, one)| one.window.may_queue(one.running + one.held.len()))
    }

    fn warning(&self) -> Option<String> {
        let state = &*lock(&self.proxy.state);
        let is_starved = |consumer: &Consumer| {
            consumer.kind == Kind::SingleActive
                && consumer.starves_at(&state.queues).is_some_and(|at| at <= Instant::now())
        };
        self.consumers(state).any(|(_, consumer)| is_starved(consumer)).then(|| {
            "its single active consumer has settled nothing within `grace`; if it waits for a whole batch, set `concurrency` \
             to that size"
                .into()
        })
    }
}
