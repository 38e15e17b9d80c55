//! What a message must pass before it runs: `serial_by`, then `dedup`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tracing::warn;

use super::{Setup, Shared};
use crate::config::KeyForm;
use crate::dedup::key::{self, Digest};
use crate::dedup::{Claim, Claims, Store};
use crate::error::Result;
use crate::hold::{Cause, Hold, Scope};
use crate::identity::Identity;
use crate::message::{DoneRecord, Message};
use crate::text::printable;

/// The stores of `serial_by` and of `dedup`.
#[derive(Clone, Default)]
pub(crate) struct Stores {
    pub serial: Option<Arc<dyn Store>>,
    pub dedup: Option<Arc<dyn Store>>,
}

pub(super) struct Gate {
    shared: Arc<Shared>,
    serial: Option<Check>,
    dedup: Option<Check>,
    keep: Duration,
    insert: Option<&'static str>,
}

struct Check {
    /// The purpose, the owner and the topic, which go into each digest before the key.
    space: [String; 3],
    form: KeyForm,
    claims: Claims,
}

/// Lets one message run. Dropping it lets the next with its keys.
pub(super) struct Pass<'a> {
    pub message: Message,
    dedup: Option<Claim<'a>>,
    _serial: Option<Claim<'a>>,
}

impl Gate {
    /// None if the consumer has neither.
    pub fn new(
        shared: &Arc<Shared>,
        Setup { config, stores, .. }: &Setup,
        identity: &Identity,
    ) -> Option<Self> {
        let keep = config.dedup.as_ref().map(|dedup| dedup.keep.0).unwrap_or_default();
        let check = |space: [&str; 3], form: &KeyForm, store: &Option<Arc<dyn Store>>| {
            let (lifecycle, scope) = (shared.lifecycle.clone(), Scope::One(shared.unit.clone()));
            let hold = move |error: &_| lifecycle.hold(Hold::new(scope.clone(), Cause::Store, error));
            let claims = Claims::new(store.clone(), identity, keep, hold);
            Check { space: space.map(Into::into), form: form.clone(), claims }
        };
        let is_forward = config.handler.as_ref().is_some_and(|handler| handler.forward.is_some());
        // A forwarded copy keeps its id, and must not find its original's record.
        let purpose = if is_forward { "dedup of forwarding" } else { "dedup" };
        // A group's consumers of several topics take turns at one key. A consumer without a group has
        // records of its own, under a name that no group can have.
        let (serial_topic, owner) = match config.group.as_str() {
            "" => (config.topic.as_str(), format!("/{}", shared.unit.name())),
            group => ("", group.into()),
        };
        let (turns, records) = (["serial_by", &config.group, serial_topic], [purpose, &owner, &config.topic]);
        let gate = Self {
            shared: shared.clone(),
            serial: config.serial_by.as_ref().map(|serial| check(turns, &serial.key, &stores.serial)),
            dedup: config.dedup.as_ref().map(|dedup| check(records, &dedup.key, &stores.dedup)),
            insert: stores.dedup.as_ref().and_then(|store| store.insert()),
            keep,
        };
        Some(gate).filter(|gate| gate.serial.is_some() || gate.dedup.is_some())
    }

    /// Waits while another runs with one of its keys. None if it is done already.
    pub async fn enter(&self, message: &Message) -> Result<Option<Pass<'_>>> {
        let mut pass = Pass { message: message.clone(), dedup: None, _serial: None };
        if let Some(serial) = &self.serial
            && let Some(key) = self.key(serial, message)
        {
            pass._serial = serial.claims.claim(key).await?;
        }
        if let Some(dedup) = &self.dedup
            && let Some(key) = self.key(dedup, message)
        {
            let Some(claim) = dedup.claims.claim(key).await? else { return Ok(None) };
            pass.dedup = Some(claim);
            pass.message.record =
                self.insert.map(|statement| Arc::new(DoneRecord { statement, key, keep: self.keep }));
        }
        Ok(Some(pass))
    }

    fn key(&self, check: &Check, message: &Message) -> Option<Digest> {
        let [purpose, owner, topic] = &check.space;
        let Some(key) = key::find(&check.form, &message.content) else {
            let count = self.shared.tally.keyless.fetch_add(1, Relaxed) + 1;
            if count <= 10 || count.is_power_of_two() {
                warn!(id = %printable(message.id()), "it lacks the key for `{purpose}`, and runs without ({count} so far)");
            }
            return None;
        };
        Some(key::digest(&[purpose.as_bytes(), owner.as_bytes(), topic.as_bytes(), &key]))
    }

    pub async fn flush(&self) {
        for check in self.serial.iter().chain(&self.dedup) {
            check.claims.flush().await;
        }
    }
}

impl Pass<'_> {
    /// Ends when the message is recorded as done.
    pub async fn finish(mut self) {
        if let Some(claim) = self.dedup.take() {
            claim.finish().await;
        }
    }
}

impl Stores {
    pub(super) async fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for store in self.serial.iter().chain(&self.dedup) {
            match store.warning().await {
                Ok(warning) => warnings.extend(warning),
                // A store that is down holds the consumer, and some keep their settings to themselves.
                Err(error) => tracing::debug!("cannot ask for the store's settings: {error}"),
            }
        }
        warnings
    }

    pub(super) async fn probe(&self) -> Result<()> {
        for store in self.serial.iter().chain(&self.dedup) {
            crate::dedup::probe(&**store).await?;
        }
        Ok(())
    }
}
