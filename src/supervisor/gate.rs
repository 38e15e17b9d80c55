//! The deploy gate: whether this instance has got so far that an old one may go.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::operator::Operator;
use crate::error::{Error, Result};
use crate::hold::Unit;
use crate::lifecycle::{Machine, Phase};
use crate::resource::State;

const LOOK_EVERY: Duration = Duration::from_millis(500);

impl Operator {
    /// Once it has passed, it always does. The error says what is missing.
    pub async fn pass_gate(&self) -> Result<()> {
        self.try_gate(true).await
    }

    /// Only an answer that someone reads is worth asking a broker for.
    async fn try_gate(&self, explains: bool) -> Result<()> {
        if !self.has_passed_gate.load(Relaxed) {
            self.check_programs()?;
            self.check_consumers(explains).await?;
            for link in self.consumers.factory.gateways.links.values() {
                link.look_for_bypass().await?;
            }
            self.check_programs()?;
            self.has_passed_gate.store(true, Relaxed);
        }
        Ok(())
    }

    /// So that it passes at the right time even if nobody asks then.
    pub async fn watch_gate(self: Arc<Self>) {
        while self.try_gate(false).await.is_err() {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    fn check_programs(&self) -> Result<()> {
        let gateways = &self.consumers.factory.gateways;
        for resource in self.resources.status() {
            let bypass = gateways.links.get(&resource.name).and_then(|link| link.bypass());
            let is_down = (resource.state != State::Up).then(|| "it is not up".into());
            let awaited = resource.awaited.map(|why| [&[why][..], &resource.problems].concat().join("; "));
            if let Some(why) = bypass.or(is_down).or(awaited) {
                return Err(Error::failed(format!("resource {}: {why}", resource.name)));
            }
        }
        match self.lifecycle.read(Machine::phase) {
            Phase::Running | Phase::Paused if self.consumers.plan().listeners == gateways.listeners() => {
                Ok(())
            }
            Phase::Running | Phase::Paused => {
                Err(Error::failed("the consumers of its listeners are being made"))
            }
            phase => Err(Error::failed(format!("it is {}", phase.name()))),
        }
    }

    async fn check_consumers(&self, explains: bool) -> Result<()> {
        for name in self.consumers.plan().consumers.keys() {
            let unit = Unit::Consumer(name.clone());
            let holds: Vec<_> = self.lifecycle.read(|machine| machine.holds_on(&unit).cloned().collect());
            let Some(consumer) = self.consumers.consumer(name) else { continue };
            let why = match holds.iter().find(|hold| hold.cause.is_outage()) {
                Some(hold) => format!("it is held ({}): {}", hold.cause.name(), hold.reason),
                None if !holds.is_empty() || consumer.has_joined() => continue,
                None => {
                    let problems = if explains { consumer.queues(false).await.problems } else { Vec::new() };
                    [&["it has not joined its group".into()][..], &problems].concat().join("; ")
                }
            };
            return Err(Error::failed(format!("consumer {name}: {why}")));
        }
        Ok(())
    }
}
