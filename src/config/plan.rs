//! The file and the program's additions, checked against each other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use indexmap::IndexMap;
use nix::sys::signal::Signal;

use super::{Action, Consumer, Dependencies, File, Handler, Kind, check_name, nested, suggest, wrong};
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
    pub consumers: IndexMap<String, Consumer>,
    /// Every consumer, with those that are one member of a group with it.
    pub members: Vec<Vec<String>>,
    pub signals: Vec<(Signal, Action)>,
    pub dependencies: Dependencies,
    /// For each consumer, all that it needs, directly or not.
    pub needs: BTreeMap<String, BTreeSet<String>>,
}

/// The parts of the longest possible stop.
pub(crate) struct StopBound {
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
        let dependencies = order_resources(&mut file, additions)?;
        let (mut consumers, mut needs) = (IndexMap::new(), BTreeMap::new());
        for name in file.consumers.keys() {
            let consumer = file.consumer(name)?;
            nested("consumers", name, check_handler(name, &consumer, additions))?;
            nested("consumers", name, check_neighbours(&consumer, &consumers))?;
            nested("consumers", name, check_listener(&file, &consumer, &consumers))?;
            needs.insert(name.clone(), needs_of(&file, name, &consumer, additions, &dependencies)?);
            consumers.insert(name.clone(), consumer);
        }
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
            signals: file.signals.actions()?,
            members: members(&consumers)?,
            file,
            consumers,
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
        let chains =
            self.dependencies.longest_chains(|name| self.file.resources[name].stop_timeout().0 + KILL_WAIT);
        StopBound {
            grace: self.file.grace.0,
            settle: KILL_WAIT
                + SETTLE_WAIT * u32::from(self.file.uses_brokers() || self.file.nacos.is_some())
                + ALERT_WAIT * u32::from(!self.file.alerts.is_empty())
                + LATE_LEAVE_WAIT * u32::from(self.consumers.values().any(Consumer::may_leave_late)),
            workers: workers.max().unwrap_or_default(),
            resources: chains.into_values().max().unwrap_or_default(),
        }
    }
}

impl File {
    pub fn is_named_as_listener(&self, resource: &str) -> bool {
        let mut handlers = self.consumers.values().filter_map(|consumer| consumer.handler.as_ref());
        handlers.any(|handler| handler.listener.as_deref() == Some(resource))
    }

    fn uses_brokers(&self) -> bool {
        !self.consumers.is_empty() || self.brokers.values().any(|broker| broker.outbox.is_some())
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
        nested("resources", name, resource.check(sources.is_some(), file.is_named_as_listener(name)))?;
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

fn check_neighbours(consumer: &Consumer, earlier: &IndexMap<String, Consumer>) -> Result<()> {
    let on_rocketmq = consumer.kind == Kind::RocketMq;
    for (name, other) in earlier.iter().filter(|(_, other)| other.broker == consumer.broker) {
        let same_group = other.group == consumer.group;
        let shares_topic = consumer.topics.iter().any(|topic| other.topics.contains(topic));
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

fn check_listener(file: &File, consumer: &Consumer, earlier: &IndexMap<String, Consumer>) -> Result<()> {
    let Some(resource) = consumer.listener().map(|listener| &listener.resource) else { return Ok(()) };
    if !file.resources.contains_key(resource) {
        let hint = suggest(resource, file.resources.keys().map(String::as_str));
        return wrong(
            "handler.listener",
            format_args!("there is no resource `{}`; {hint}", super::shown(resource)),
        );
    }
    let is_elsewhere = |other: &Consumer| {
        other.broker != consumer.broker && other.listener().is_some_and(|other| other.resource == *resource)
    };
    match earlier.iter().find(|(_, other)| is_elsewhere(other)) {
        Some((name, _)) => wrong(
            "handler.listener",
            format_args!(
                "`{name}` has this program on another broker, and a program is given only one gateway"
            ),
        ),
        None => Ok(()),
    }
}

/// Consumers of one RocketMQ group are one member, unless they all have the same topics.
fn members(consumers: &IndexMap<String, Consumer>) -> Result<Vec<Vec<String>>> {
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

fn needs_of(
    file: &File,
    name: &str,
    consumer: &Consumer,
    additions: &Additions,
    dependencies: &Dependencies,
) -> Result<BTreeSet<String>> {
    let mut direct =
        file.consumers[name].needs.clone().unwrap_or_else(|| file.resources.keys().cloned().collect());
    let function = additions.functions.iter().find(|(consumer, _)| consumer == name);
    direct.extend(function.into_iter().flat_map(|(_, values)| values).cloned());
    direct.extend(consumer.listener().map(|listener| listener.resource.clone()));
    dependencies.closure(&direct).map_err(|error| error.at(format_args!("consumers.{name}.needs")))
}
