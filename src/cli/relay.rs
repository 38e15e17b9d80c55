//! `mqrun relay`: a member of the group that passes messages on in batches, and handles none.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::admin::{Opened, Target, stop_signals};
use crate::broker::{CloseResult, Delivery, Patience, Sent, Settlement, Source, Subscription};
use crate::config::{Kind, Loader};
use crate::error::{Error, Result};
use crate::identity::Identity;
use crate::message::Outgoing;

const BATCH: usize = 8192;
const BATCH_BYTES: usize = 4 << 20;
const SURVEY_EVERY: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    target: Target,
    /// The wider topic
    #[arg(long, value_name = "TOPIC")]
    to: String,
    /// How many queues to create it with, over all the brokers
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=16_384))]
    queues: u16,
    /// Change nothing
    #[arg(long)]
    dry_run: bool,
}

struct Relay<'a> {
    opened: &'a mut Opened,
    source: &'a dyn Source,
    member: &'a str,
    to: &'a str,
    bar: ProgressBar,
}

pub(super) fn run(loader: &Loader, options @ Options { target, to, dry_run, .. }: &Options) -> Result<()> {
    Kind::RocketMq.check_topic(to).map_err(Error::invalid)?;
    let (queues, moved, left) = target.with_admin(loader, async |opened| {
        if opened.config.topic == *to {
            return Err(Error::invalid("that is the consumer's own topic; give another"));
        }
        let queues = opened.admin.widen(to, options.queues, *dry_run).await?;
        let moved = if *dry_run { 0 } else { relay(opened, options).await? };
        Ok((queues, moved, opened.admin.survey().await?.iter().filter_map(|queue| queue.lag).sum::<u64>()))
    })?;
    let text = match (dry_run, left) {
        (true, _) => format!("would move up to {left} messages to {to}, with {queues} queues"),
        (_, 0) => format!("moved {moved} messages to {to}, which has {queues} queues; none is left"),
        _ => format!("moved {moved} messages to {to}; {left} are left, so run this again to go on"),
    };
    target.sum_up(text, json!({"moved": moved, "left": left, "queues": queues, "dry_run": dry_run}))
}

async fn relay(opened: &mut Opened, options: &Options) -> Result<u64> {
    let stop = stop_signals()?;
    crate::state_dir::create(&opened.file.state_dir)?;
    let mut identity = Identity::new(&opened.file.state_dir, &format!("{}@relay", options.target.consumer));
    identity.note()?;
    let mut config = opened.config.clone();
    // It takes in order and sends in order, so it need not go one at a time.
    (config.ordered, config.prefetch.messages, config.prefetch.bytes.0) = (false, 2 * BATCH, 2 * BATCH_BYTES);
    let subscription =
        Subscription { config, member: identity.member.clone(), previous: identity.previous.clone() };
    let source = opened.broker.clone().subscribe(subscription);
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} {per_sec:0} {eta}");
    let bar = ProgressBar::no_length().with_style(style.map_err(Error::failed)?);
    let mut relay = Relay { opened, source: &*source, member: &identity.member, to: &options.to, bar };
    let ended = relay.work(&stop).await;
    let moved = relay.bar.position();
    relay.bar.finish_and_clear();
    let left = match source.close().await {
        CloseResult::Clean => identity.forget(),
        CloseResult::Claimed(_) => Ok(()),
        CloseResult::Unsettled(why) => {
            Err(Error::new(Error::UNCLEAN, format!("some will be moved again: {why}")))
        }
    };
    ended.and(left).map(|()| moved).map_err(|error| error.within(format_args!("{moved} moved")))
}

impl Relay<'_> {
    async fn work(&mut self, stop: &CancellationToken) -> Result<()> {
        let mut survey_at = Instant::now();
        while !stop.is_cancelled() {
            if survey_at <= Instant::now() {
                if self.survey().await? == 0 {
                    break;
                }
                survey_at = Instant::now() + SURVEY_EVERY;
            }
            if !self.pass_on().await? {
                drop(timeout(SURVEY_EVERY, self.source.arrivals().notified()).await);
            }
        }
        Ok(())
    }

    /// How many are left.
    async fn survey(&mut self) -> Result<u64> {
        let queues = self.opened.admin.survey().await?;
        if let Some(other) =
            queues.iter().filter_map(|queue| queue.owner.as_ref()).find(|owner| *owner != self.member)
        {
            return Err(Error::failed(format!("stopped, as {other} has joined the group")));
        }
        let left = queues.iter().filter_map(|queue| queue.lag).sum();
        self.bar.set_length(self.bar.length().unwrap_or(0).max(left).max(self.bar.position()));
        Ok(left)
    }

    /// False if nothing was at hand.
    async fn pass_on(&self) -> Result<bool> {
        let (mut deliveries, mut copies, mut bytes, mut any) = (Vec::new(), Vec::new(), 0, false);
        while deliveries.len() < BATCH
            && bytes < BATCH_BYTES
            && let Some(delivery) = Delivery::take(self.source)
        {
            any = true;
            let mut copy = Outgoing::copy_of(&delivery.message, self.to);
            if let Err(error) = self.opened.broker.check(&copy) {
                dead_letter(delivery, &error);
                continue;
            }
            // What keeps order for a message without a key is the queue that it is in.
            let by_queue = (self.opened.config.ordered && copy.content.keys.is_empty())
                .then(|| delivery.queue().to_string());
            copy.routing_key = delivery.message.property("__SHARDINGKEY").map(Into::into).or(by_queue);
            bytes += copy.content.weight();
            copies.push(copy);
            deliveries.push(delivery);
        }
        let mut failure = None;
        for (delivery, sent) in
            deliveries.into_iter().zip(self.opened.broker.send(&copies, Patience::Brief).await)
        {
            match sent {
                Sent::Confirmed => {
                    delivery.settle(Settlement::Ack);
                    self.bar.inc(1);
                }
                Sent::Rejected(error) => dead_letter(delivery, &error),
                Sent::Deferred(error) | Sent::Unknown(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(any), Err)
    }
}

fn dead_letter(delivery: Delivery<'_>, error: &Error) {
    tracing::error!(id = %crate::text::printable(delivery.message.id()), "dead: {error}");
    delivery.settle(Settlement::Dead { error: error.to_string() });
}
