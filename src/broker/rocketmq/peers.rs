//! Asks the group's other clients what they take. They know nothing of mqrun's allocation, so all that it can do is to
//! skip nothing of theirs, and to say so if they skip something.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tokio::sync::watch;

use super::group::Group;
use super::member::call::{Answer, Master};
use super::member::{Profile, Takes};
use super::wire::heartbeat::{Settings, SubscriptionData};
use super::wire::{code, status};
use crate::problems::Warnings;

/// A client that has just started may not answer yet.
const TRIES: u32 = 3;
const BETWEEN_TRIES: Duration = Duration::from_millis(500);

/// The group's members, and the broker that listed them.
pub(super) type Listing = Option<(Master, Vec<String>)>;

impl Group {
    /// Ends only when `listings` does. A client may subscribe anew at any time, so each is asked again now and then.
    pub(super) async fn ask_other_clients(
        &self,
        mut listings: watch::Receiver<Listing>,
        warnings: &Warnings,
        learn: impl Fn(&str, Takes),
    ) {
        let mut asked: BTreeMap<String, Instant> = BTreeMap::new();
        while listings.changed().await.is_ok() {
            let Some((to, members)) = listings.borrow_and_update().clone() else { continue };
            asked.retain(|member, at| members.contains(member) && at.elapsed() < Warnings::RECHECK);
            for member in members.into_iter().filter(|member| Profile::of(member).is_none()) {
                if asked.contains_key(&member) {
                    continue;
                }
                let theirs = self.insist_on_subscriptions(&to, &member).await;
                if let Some(loss) = theirs.as_ref().and_then(|theirs| self.loss_by(&member, theirs)) {
                    warnings.report(loss);
                }
                learn(&member, takes(&theirs.unwrap_or_default()));
                asked.insert(member, Instant::now());
            }
        }
    }

    /// What that member does to this one's messages, in its own queues.
    fn loss_by(&self, member: &str, theirs: &[SubscriptionData]) -> Option<String> {
        let their_takes = takes(theirs);
        let of_topic = |topic: &str| {
            let Some(one) = theirs.iter().find(|one| one.topic == topic) else {
                return Some(format!(
                    "does not subscribe to {topic}, so nobody reads its share of those queues"
                ));
            };
            let is_covered = their_takes.of_topic(topic)?.covers(self.subscriptions.takes.of_topic(topic)?);
            let (other, own) = (one.selector().expression(), self.expression(topic).1);
            (!is_covered).then(|| {
                format!("takes `{other:.200}` from {topic}, and this member takes `{own}`, so it skips the rest in its queues")
            })
        };
        let extra = || {
            let is_extra =
                |one: &&SubscriptionData| !self.subscriptions.names().any(|ours| **ours == one.topic);
            let topic = &theirs.iter().find(is_extra)?.topic;
            Some(format!(
                "also subscribes to {topic:.200}, so nobody reads this member's share of those queues"
            ))
        };
        let what = self.subscriptions.topics.iter().find_map(|topic| of_topic(&topic.name)).or_else(extra)?;
        Some(format!("members of group {} disagree: the other client {member} {what}", self.name))
    }

    async fn insist_on_subscriptions(&self, to: &Master, member: &str) -> Option<Vec<SubscriptionData>> {
        for tries in 1..=TRIES {
            match self.subscriptions_of(to, member).await {
                Ok(theirs) => return Some(theirs),
                Err(fault) => tracing::debug!("cannot ask what {member} subscribes to: {}", fault.text),
            }
            if tries < TRIES {
                tokio::time::sleep(BETWEEN_TRIES).await;
            }
        }
        None
    }

    /// Where the broker does not pass the question on, its own table has the newest member's subscriptions.
    async fn subscriptions_of(&self, to: &Master, member: &str) -> Answer<Vec<SubscriptionData>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Connections {
            subscription_table: BTreeMap<String, SubscriptionData>,
        }
        // The broker waits 10 s for a member that is frozen, which is too long for the control lane.
        let ask = self.command(code::RUNNING_INFO).with("clientId", member).with("jstackEnable", false);
        let response = self.pulls.ask(to, ask).await?;
        if !response.is_forbidden() && response.code() != status::NOT_SUPPORTED {
            return Ok(Settings::read(response)?.subscriptions);
        }
        let table =
            self.pulls.ask(to, self.command(code::CONNECTIONS)).await?.success()?.json::<Connections>()?;
        Ok(table.subscription_table.into_values().collect())
    }
}

fn takes(subscriptions: &[SubscriptionData]) -> Takes {
    Takes::new(subscriptions.iter().map(|one| (one.topic.as_str(), one.selector())))
}
