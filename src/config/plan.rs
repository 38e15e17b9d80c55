//! The file and the program's additions, checked against each other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use indexmap::IndexMap;
use nix::sys::signal::Signal;

use super::{Action, Dependencies, File, Kind, StoreName, check_name, nested, suggest, wrong};
use crate::error::{Error, Result};

/// How long a killed process or a cancelled function gets to be gone.
pub(crate) const KILL_WAIT: Duration = Duration::from_secs(1);
/// How long a broker gets to take the last outcomes and the member's leave.
pub(crate) const SETTLE_WAIT: Duration = Duration::from_secs(5);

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
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub file: File,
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

    fn check(mut file: File, additions: &Additions) -> Result<Self> {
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
        let mut needs = BTreeMap::new();
        for index in 0..file.consumers.len() {
            let (name, needed) = check_consumer(&mut file, index, additions, &dependencies)?;
            needs.insert(name, needed);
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
        Ok(Self { signals: file.signals.actions()?, file, dependencies, needs })
    }

    pub fn stop_bound(&self) -> StopBound {
        let handlers = self.file.consumers.values().filter_map(|consumer| consumer.handler.as_ref());
        let workers = handlers.filter(|handler| handler.worker.is_some());
        let chains =
            self.dependencies.longest_chains(|name| self.file.resources[name].stop_timeout().0 + KILL_WAIT);
        StopBound {
            grace: self.file.grace.0,
            settle: KILL_WAIT
                + SETTLE_WAIT * u32::from(self.file.uses_brokers() || self.file.nacos.is_some())
                + ALERT_WAIT * u32::from(!self.file.alerts.is_empty()),
            workers: workers.map(|handler| handler.stop_timeout().0 + KILL_WAIT).max().unwrap_or_default(),
            resources: chains.into_values().max().unwrap_or_default(),
        }
    }
}

impl File {
    fn uses_brokers(&self) -> bool {
        !self.consumers.is_empty() || self.brokers.values().any(|broker| broker.outbox.is_some())
    }
}

/// Also fills in its defaults.
fn check_forward(file: &mut File, index: usize) -> Result<()> {
    let consumer = &file.consumers[index];
    let Some(mut forward) = consumer.handler.as_ref().and_then(|handler| handler.forward.clone()) else {
        return Ok(());
    };
    for (given, default) in [(&mut forward.broker, &consumer.broker), (&mut forward.topic, &consumer.topic)] {
        if given.is_empty() {
            given.clone_from(default);
        }
    }
    file.choose_broker(Some(&forward.broker)).map_err(|error| error.within("handler.forward.broker"))?;
    let (kind, is_routed) =
        (file.kind_of(&forward.broker), forward.exchange.is_some() || forward.routing_key.is_some());
    kind.check_topic(&forward.topic).or_else(|why| wrong("handler.forward.topic", why))?;
    if is_routed && kind != Kind::RabbitMq {
        return wrong("handler.forward", "only RabbitMQ has exchanges and routing keys");
    }
    if !is_routed && (&forward.broker, &forward.topic) == (&consumer.broker, &consumer.topic) {
        return wrong(
            "handler.forward",
            "it would send each message back to this consumer; give another `broker` or `topic`",
        );
    }
    file.consumers[index].handler.iter_mut().for_each(|handler| handler.forward = Some(forward.clone()));
    Ok(())
}

/// Also gives `serial_by` its default store.
fn check_stores(file: &mut File, index: usize) -> Result<()> {
    let consumer = &mut file.consumers[index];
    let dedup = consumer.dedup.as_ref().map(|dedup| dedup.store.clone());
    let serial = consumer.serial_by.as_mut().and_then(|serial| {
        serial.store = serial.store.take().or_else(|| dedup.clone());
        serial.store.clone()
    });
    for (key, store) in [("dedup.store", dedup), ("serial_by.store", serial)] {
        if let Some(StoreName::Sql(broker)) = store {
            file.check_sql(&broker, key)?;
        }
    }
    Ok(())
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

fn check_consumer(
    file: &mut File,
    index: usize,
    additions: &Additions,
    dependencies: &Dependencies,
) -> Result<(String, BTreeSet<String>)> {
    let name = file.consumers.keys()[index].clone();
    let at = |key: &str| format!("consumers.{name}.{key}");
    file.consumers[index] = file.consumer(&name)?;
    let kind = file.kind_of(&file.consumers[index].broker);
    nested("consumers", &name, check_forward(file, index).and_then(|()| check_stores(file, index)))?;
    let (consumer, on_rocketmq) = (&file.consumers[index], kind == Kind::RocketMq);

    let function = additions.functions.iter().find(|(consumer, _)| *consumer == name);
    match (function, &consumer.handler) {
        (None, None) => {
            return wrong(at("handler"), "this is missing; give `worker`, `exec`, `http` or `forward`");
        }
        (Some(_), Some(_)) => {
            return wrong(at("handler"), "the program supplies a function, so leave this out");
        }
        _ => {}
    }
    for (other_name, other) in
        file.consumers.iter().take(index).filter(|(_, other)| other.broker == consumer.broker)
    {
        let same_group = other.group == consumer.group;
        if on_rocketmq && same_group && !other.subscribes_like(consumer) {
            let why = "members of a group overwrite each other's subscriptions, so use another group";
            return wrong(
                at("group"),
                format_args!("`{other_name}` has it too, and subscribes otherwise; {why}"),
            );
        }
        if !on_rocketmq && !same_group && other.topic == consumer.topic && other.tags.overlap(&consumer.tags)
        {
            let why = "this broker is a work queue, which gives each message to one consumer";
            return wrong(
                at("group"),
                format_args!("`{other_name}` takes the same messages in another group; {why}"),
            );
        }
    }
    let mut direct = consumer.needs.clone().unwrap_or_else(|| file.resources.keys().cloned().collect());
    direct.extend(function.into_iter().flat_map(|(_, values)| values).cloned());
    let needs = dependencies.closure(&direct).map_err(|error| error.within(at("needs")))?;
    Ok((name, needs))
}
