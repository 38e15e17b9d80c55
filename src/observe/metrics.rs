//! A status as Prometheus metrics. Their names and labels are public, and no label comes from a message.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::status::{ConsumerStatus, Status};
use crate::hold::Cause;
use crate::resource::State;

pub(super) fn render(status: Status) -> Result<String, fmt::Error> {
    let (mut registry, mut text) = (Registry::with_prefix("mqrun"), String::new());
    registry.register_collector(Box::new(Snapshot(status)));
    prometheus_text::encode(&mut text, &registry).map(|()| text)
}

struct Snapshot(Status);

type Labels<'a> = Vec<(&'static str, &'a str)>;

fn family<'a, M: EncodeMetric>(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (Labels<'a>, M)>,
) -> fmt::Result {
    let mut samples = samples.into_iter().peekable();
    let Some((_, first)) = samples.peek() else { return Ok(()) };
    let mut family = encoder.encode_descriptor(name, help, None, first.metric_type())?;
    samples.try_for_each(|(labels, metric)| metric.encode(family.encode_family(&labels)?))
}

fn gauge(value: impl Into<u64>) -> ConstGauge<u64> {
    ConstGauge::new(value.into())
}

fn of<'a>(consumer: &'a ConsumerStatus, more: &[(&'static str, &'a str)]) -> Labels<'a> {
    [&[("consumer", consumer.name.as_str())], more].concat()
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (status, to) = (&self.0, &mut encoder);
        family(to, "run", "MQ_RUN: 1 only while running.", [(Vec::new(), gauge(status.mq_run))])?;
        self.consumers(to)?;
        let resources =
            || status.resources.iter().map(|resource| (vec![("resource", resource.name.as_str())], resource));
        let up = resources().map(|(labels, resource)| (labels, gauge(resource.state == State::Up)));
        family(to, "resource_up", "Whether the resource is ready.", up)?;
        let restarts =
            resources().map(|(labels, resource)| (labels, ConstCounter::new(u64::from(resource.restarts))));
        family(to, "resource_restarts", "Restarts of the resource.", restarts)?;
        let rows = status.outboxes.iter().flat_map(|outbox| {
            [("waiting", outbox.waiting), ("set_aside", outbox.set_aside)].into_iter().filter_map(
                |(state, rows)| {
                    Some((vec![("broker", outbox.broker.as_str()), ("state", state)], gauge(rows?)))
                },
            )
        });
        family(to, "outbox_rows", "Rows in the broker's outbox.", rows)
    }
}

impl Snapshot {
    fn consumers(&self, to: &mut DescriptorEncoder) -> fmt::Result {
        let all = || self.0.consumers.iter();
        let counters = |count: fn(&ConsumerStatus) -> u64| {
            all().map(move |one| (of(one, &[]), ConstCounter::new(count(one))))
        };
        let gauges = |read: fn(&ConsumerStatus) -> Option<u64>| {
            all().filter_map(move |one| Some((of(one, &[]), gauge(read(one)?))))
        };
        let outcomes = all().flat_map(|one| {
            let counts = [
                ("ack", one.counts.acked),
                ("retry", one.counts.retried),
                ("dead", one.counts.dead),
                ("cut_off", one.counts.cut_off),
            ];
            counts.map(|(outcome, count)| (of(one, &[("outcome", outcome)]), ConstCounter::new(count)))
        });
        family(to, "outcomes", "Attempts, by how they ended.", outcomes)?;
        let times = all().filter_map(|one| Some((of(one, &[]), one.activity.times.clone()?)));
        family(to, "handler_seconds", "How long attempts took.", times)?;
        family(to, "running", "Messages that are being handled.", gauges(|one| Some(one.counts.running)))?;
        family(to, "lag", "Messages that the whole group has yet to settle.", gauges(|one| one.lag))?;
        let blocked =
            gauges(|one| Some(one.source.queues.iter().filter(|queue| queue.head.is_some()).count() as u64));
        family(to, "blocked_queues", "Ordered queues that a failing message holds.", blocked)?;
        family(
            to,
            "blocked_keys",
            "Keys of order_by that a failing message holds.",
            gauges(|one| Some(one.activity.blocked_keys)),
        )?;
        let sizes = all().filter_map(|one| Some((of(one, &[]), one.activity.batch_sizes.clone()?)));
        family(to, "batch_size", "How many messages each batch had.", sizes)?;
        let waits = all().map(|one| (of(one, &[]), ConstCounter::new(one.activity.rate_wait_seconds)));
        family(
            to,
            "rate_wait_seconds",
            "Time for which a message could have started but for the rate.",
            waits,
        )?;
        family(
            to,
            "troubles",
            "Current failures in talking to the broker.",
            gauges(|one| Some(one.source.problems.len() as u64)),
        )?;
        let holds = all().flat_map(|one| {
            Cause::ALL.map(|cause| (of(one, &[("cause", cause.name())]), gauge(one.held_by.contains(&cause))))
        });
        family(to, "held", "Whether this cause holds the consumer.", holds)?;
        family(
            to,
            "handovers",
            "Times that this member took a queue.",
            counters(|one| one.counts.handovers),
        )?;
        family(
            to,
            "dedup_hits",
            "Messages that were skipped as done.",
            counters(|one| one.counts.duplicates),
        )?;
        family(
            to,
            "keyless",
            "Messages that lacked the key of dedup, serial_by or order_by.",
            counters(|one| one.counts.keyless),
        )
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Snapshot")
    }
}
