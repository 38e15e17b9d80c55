//! The file and the program's additions, checked against each other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use indexmap::IndexMap;
use nix::sys::signal::Signal;

use super::consumer::ConsumerSection;
use super::{
    Action, Consumer, Dependencies, File, Guidance, Handler, Kind, Listeners, check_name, nested, suggest,
    wrong,
};
use crate::error::{Error, Result};

/// How long a killed process or a cancelled function gets to be gone.
pub(crate) const KILL_WAIT: Duration = Duration::from_secs(1);
/// How long a broker gets to take the last outcomes and the member's leave.
pub(crate) const SETTLE_WAIT: Duration = Duration::from_secs(5);

/// How long a member gets to leave, if it had to wait until its listener's program had stopped.
pub(crate) const LATE_LEAVE_WAIT: Duration = Duration::from_secs(2);
/// How long the last alert gets.
pub(crate) const ALERT_WAIT: Duration = Duration::from_secs(2);

const MAX_RESOURCES: usize = 256;
const MAX_CONSUMERS: usize = 1024;

/// What a program that embeds mqrun adds to the file.
#[derive(Clone, Default)]
pub(crate) struct Additions {
    /// Rust values, each with the values that it is built from.
    pub values: Vec<(String, Vec<String>)>,
    /// Consumers that have a Rust function, each with the values that it is given.
    pub functions: Vec<(String, Vec<String>)>,
    /// Those of them whose function takes one message, and not a batch.
    pub unbatched: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub file: File,
    /// Those of the file that have a handler of their own, and one for each listener that a program has now.
    pub consumers: IndexMap<String, Consumer>,
    /// The file's settings for listeners.
    pub entries: IndexMap<String, Consumer>,
    /// These two are by resource.
    pub listeners: BTreeMap<String, Listeners>,
    pub guidance: BTreeMap<String, Guidance>,
    /// Where an entry differs from its program.
    pub notes: BTreeSet<String>,
    /// Every consumer, with those that are one member of a group with it.
    pub members: Vec<Vec<String>>,
    pub signals: Vec<(Signal, Action)>,
    pub dependencies: Dependencies,
    /// For each consumer, all that it needs, directly or not.
    pub needs: BTreeMap<String, BTreeSet<String>>,
}

/// The parts of the longest possible stop.
pub(crate) struct StopBound {
    /// Twice over with a gateway, for messages that wait in a listener's client.
    pub grace: Duration,
    /// Cutting off what overran, settling with the brokers, and the last alert.
    pub settle: Duration,
    pub workers: Duration,
    pub resources: Duration,
}

impl StopBound {
    pub fn total(&self) -> Duration {
        self.grace + self.settle + self.workers + self.resources
    }
}

impl Plan {
    pub fn new(file: File, additions: &Additions) -> Result<Self> {
        let path = file.path.clone();
        Self::check(file, additions).map_err(|error| error.within(path.display()))
    }

    pub(super) fn check(mut file: File, additions: &Additions) -> Result<Self> {
        if !file.uses_brokers() && file.resources.is_empty() {
            return Err(Error::invalid(
                "there is nothing to run: give `consumers`, `resources` or an `outbox`",
            ));
        }
        if file.resources.len() > MAX_RESOURCES || file.consumers.len() > MAX_CONSUMERS {
            return Err(Error::invalid(format!(
                "the limits are {MAX_RESOURCES} resources and {MAX_CONSUMERS} consumers"
            )));
        }
        let mut all = IndexMap::new();
        for name in file.consumers.keys() {
            let consumer = file.consumer(name)?;
            nested("consumers", name, check_handler(name, &consumer, additions))?;
            nested("consumers", name, check_neighbours(&consumer, &all))?;
            all.insert(name.clone(), consumer);
        }
        for (name, consumer) in &all {
            nested("consumers", name, give_gateway(&mut file, consumer))?;
        }
        check_gateways(&file)?;
        let dependencies = order_resources(&mut file, additions)?;
        let mut needs = BTreeMap::new();
        for (name, section) in &file.consumers {
            let function = additions.functions.iter().find(|(consumer, _)| consumer == name);
            let values = function.into_iter().flat_map(|(_, values)| values).cloned();
            let all = file.needs_of(section, values, &dependencies);
            let all = all.map_err(|error| error.at(format_args!("consumers.{name}.needs")))?;
            needs.extend(section.program().is_none().then(|| (name.clone(), all)));
        }
        let (entries, consumers): (IndexMap<_, _>, IndexMap<_, _>) =
            all.into_iter().partition(|(_, consumer)| consumer.listener().is_some());
        for (index, (name, _)) in additions.functions.iter().enumerate() {
            if !file.consumers.contains_key(name) {
                let hint = suggest(name, file.consumers.keys().map(String::as_str));
                return wrong(
                    "consumers",
                    format_args!("the program has a handler for `{name}`, which is not here; {hint}"),
                );
            }
            if additions.functions[..index].iter().any(|(earlier, _)| earlier == name) {
                return wrong(format_args!("consumers.{name}"), "the program gives it two handlers");
            }
        }
        Ok(Self {
            signals: file.signals.actions(file.has_gateway())?,
            members: members(&consumers)?,
            file,
            consumers,
            entries,
            listeners: BTreeMap::new(),
            guidance: BTreeMap::new(),
            notes: BTreeSet::new(),
            dependencies,
            needs,
        })
    }

    /// The first setting in which the other differs, of those that a running instance cannot change.
    pub fn fixed_difference(&self, other: &Self) -> Option<&'static str> {
        let (own, file) = (&self.file, &other.file);
        let settings = [
            ("brokers", own.brokers == file.brokers),
            ("resources", own.resources == file.resources && self.dependencies == other.dependencies),
            ("nacos", own.nacos == file.nacos),
            ("alerts", own.alerts == file.alerts),
            ("metrics", own.metrics == file.metrics),
            ("signals", self.signals == other.signals),
            ("state_dir", own.state_dir == file.state_dir),
        ];
        settings.into_iter().find_map(|(key, is_same)| (!is_same).then_some(key))
    }

    pub fn stop_bound(&self) -> StopBound {
        let workers = self.consumers.values().filter_map(|consumer| match &consumer.handler {
            Handler::Worker(worker) => Some(worker.stop_timeout.0 + KILL_WAIT),
            _ => None,
        });
        let chains = self.dependencies.longest_chains(|name| {
            let resource = &self.file.resources[name];
            // A gateway may then have messages to send back.
            resource.stop_timeout().0 + KILL_WAIT + SETTLE_WAIT * u32::from(resource.gateway.is_some())
        });
        StopBound {
            grace: self.file.grace.0 * if self.file.has_gateway() { 2 } else { 1 },
            settle: KILL_WAIT
                + SETTLE_WAIT * u32::from(self.file.uses_brokers() || self.file.nacos.is_some())
                + ALERT_WAIT * u32::from(!self.file.alerts.is_empty())
                + LATE_LEAVE_WAIT * u32::from(self.file.has_gateway()),
            workers: workers.max().unwrap_or_default(),
            resources: chains.into_values().max().unwrap_or_default(),
        }
    }
}

impl File {
    pub fn is_named_as_listener(&self, resource: &str) -> bool {
        self.consumers.values().any(|consumer| consumer.program().is_some_and(|name| name == resource))
    }

    pub fn has_gateway(&self) -> bool {
        self.resources.values().any(|resource| resource.gateway.is_some())
    }

    fn uses_brokers(&self) -> bool {
        !self.consumers.is_empty()
            || self.has_gateway()
            || self.brokers.values().any(|broker| broker.outbox.is_some())
    }

    /// All that a consumer needs, directly or not. Its handler uses `more` in any case.
    pub(super) fn needs_of(
        &self,
        consumer: &ConsumerSection,
        more: impl IntoIterator<Item = String>,
        dependencies: &Dependencies,
    ) -> Result<BTreeSet<String>> {
        let mut direct = consumer.needs.clone().unwrap_or_else(|| self.resources.keys().cloned().collect());
        direct.extend(more);
        dependencies.closure(&direct)
    }
}

fn order_resources(file: &mut File, additions: &Additions) -> Result<Dependencies> {
    for (index, (name, _)) in additions.values.iter().enumerate() {
        if additions.values[..index].iter().any(|(earlier, _)| earlier == name) {
            return wrong(format_args!("resources.{name}"), "the program supplies it twice");
        }
        file.resources.entry(name.clone()).or_default();
    }
    let mut direct: IndexMap<String, Vec<String>> = IndexMap::new();
    for (name, resource) in &file.resources {
        let sources = additions.values.iter().find(|(value, _)| value == name).map(|(_, sources)| sources);
        check_name("resources", name)?;
        nested("resources", name, resource.check(sources.is_some()))?;
        let mut needs = resource.needs.clone().unwrap_or_else(|| direct.keys().cloned().collect());
        needs.extend(sources.into_iter().flatten().cloned());
        direct.insert(name.clone(), needs);
    }
    Dependencies::new(&direct)
}

fn check_handler(name: &str, consumer: &Consumer, additions: &Additions) -> Result<()> {
    let has_function = additions.functions.iter().any(|(consumer, _)| consumer == name);
    match (has_function, consumer.handler == Handler::Function) {
        (false, true) => {
            wrong("handler", "this is missing; give `worker`, `exec`, `http`, `forward` or `listener`")
        }
        (true, false) => wrong("handler", "the program supplies a function, so leave this out"),
        _ if consumer.batch.is_some() && additions.unbatched.iter().any(|consumer| consumer == name) => {
            wrong("batch", "the program's function takes one message; add it with `batch_handler` instead")
        }
        _ => Ok(()),
    }
}

pub(super) fn check_neighbours(consumer: &Consumer, earlier: &IndexMap<String, Consumer>) -> Result<()> {
    let on_rocketmq = consumer.kind == Kind::RocketMq;
    for (name, other) in earlier.iter().filter(|(_, other)| other.broker == consumer.broker) {
        let same_group = other.group == consumer.group;
        let shares_topic = consumer.topics == other.topics
            || consumer.topics.iter().any(|topic| other.topics.contains(topic));
        if on_rocketmq && same_group && shares_topic && !other.subscribes_like(consumer) {
            let why = "members of a group overwrite each other's subscriptions, so use another group";
            return wrong("group", format_args!("`{name}` has it too, and subscribes otherwise; {why}"));
        }
        if same_group && shares_topic && consumer.listener().and(other.listener()).is_some() {
            return wrong(
                "group",
                format_args!("`{name}` has it too, with the same topic and a listener; keep one"),
            );
        }
        if !shares_topic || !other.tags.overlap(&consumer.tags) {
            continue;
        }
        if !on_rocketmq && !same_group {
            let why = "this broker is a work queue, which gives each message to one consumer";
            return wrong("group", format_args!("`{name}` takes the same messages in another group; {why}"));
        }
        if same_group && !consumer.handler.does_the_same_as(&other.handler) {
            let advice =
                if on_rocketmq { "give each a group of its own" } else { "give each a topic of its own" };
            return wrong(
                "handler",
                format_args!(
                    "`{name}` takes the same messages with another handler, so each would get only some; {advice}"
                ),
            );
        }
    }
    Ok(())
}

/// A `listener` handler implies that its resource has a `gateway`.
fn give_gateway(file: &mut File, consumer: &Consumer) -> Result<()> {
    let Some(name) = consumer.listener().map(|listener| &listener.resource) else { return Ok(()) };
    let hint = match name.as_str() {
        super::flags::APP => "add it, or give its command after `--`".into(),
        _ => suggest(name, file.resources.keys().map(String::as_str)),
    };
    let Some(resource) = file.resources.get_mut(name) else {
        return wrong(
            "handler.listener",
            format_args!("there is no resource `{}`; {hint}", super::shown(name)),
        );
    };
    if *resource.gateway.get_or_insert_with(|| consumer.broker.clone()) != consumer.broker {
        return wrong(
            "handler.listener",
            "this program is on another broker too, and a program is given only one gateway",
        );
    }
    if resource.pass_through.contains(consumer.group_or_queue()) {
        return wrong(
            "group",
            format_args!("`resources.{name}.pass_through` names it, so these settings would not apply"),
        );
    }
    Ok(())
}

fn check_gateways(file: &File) -> Result<()> {
    let mut fixed = BTreeSet::new();
    for (name, resource) in &file.resources {
        let Some(broker) = &resource.gateway else { continue };
        let key = format!("resources.{name}.gateway");
        file.choose_broker(Some(broker)).map_err(|error| error.at(&key))?;
        if file.kind_of(broker) == Kind::Sql {
            return wrong(key, "only RocketMQ and RabbitMQ have a gateway");
        }
        if file.brokers[broker].gateway_port().is_some() && !fixed.insert(broker) {
            return wrong(
                format_args!("brokers.{broker}.gateway"),
                "two programs cannot share a port; declare the broker once for each (see CHANGELOG.md, 0.2.0)",
            );
        }
    }
    Ok(())
}

/// Consumers of one RocketMQ group are one member, unless they all have the same topics.
pub(super) fn members(consumers: &IndexMap<String, Consumer>) -> Result<Vec<Vec<String>>> {
    let mut groups: IndexMap<(&str, &str), Vec<&String>> = IndexMap::new();
    let mut members = Vec::new();
    for (name, consumer) in consumers {
        match consumer.kind {
            Kind::RocketMq => groups.entry((&consumer.broker, &consumer.group)).or_default().push(name),
            _ => members.push(vec![name.clone()]),
        }
    }
    for names in groups.into_values() {
        let distinct: BTreeSet<&Vec<String>> = names.iter().map(|name| &consumers[*name].topics).collect();
        let broadcasts = names.iter().filter(|name| consumers[**name].broadcast.is_some()).count();
        if broadcasts > 0 && (broadcasts, distinct.len()) != (names.len(), names.len()) {
            let why = "the consumers of a group must all have it or all lack it, and with it each needs its own topic";
            return wrong(format_args!("consumers.{}.broadcast", names[0]), why);
        }
        match distinct.len() {
            1 => members.extend(names.into_iter().map(|name| vec![name.clone()])),
            count if count == names.len() => members.push(names.into_iter().cloned().collect()),
            _ => {
                let why =
                    "its consumers have different topics and so are one member, but two have the same topic";
                return wrong(format_args!("consumers.{}.group", names[0]), why);
            }
        }
    }
    Ok(members)
}
