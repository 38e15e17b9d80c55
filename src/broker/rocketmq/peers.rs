//! Notices members that subscribe otherwise. Each queue is filtered by its owner alone, so what only another
//! member would take is skipped there for good.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use serde::Deserialize;
use tokio::sync::watch;

use super::group::Group;
use super::member::call::{Answer, Master};
use super::wire::code;
use crate::problems::Warnings;

/// The group's members, and the broker that listed them.
pub(super) type Listing = Option<(Master, Vec<String>)>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Subscription {
    topic: String,
    sub_string: Option<String>,
}

impl Group {
    /// Ends only when `listings` does. A member keeps its subscription for as long as its id, so each is asked once.
    pub(super) async fn compare_members(&self, mut listings: watch::Receiver<Listing>, warnings: &Warnings) {
        let mut known: BTreeMap<String, Result<Option<String>, Instant>> = BTreeMap::new();
        while listings.changed().await.is_ok() {
            let Some((to, members)) = listings.borrow_and_update().clone() else { continue };
            known.retain(|member, answer| {
                members.contains(member) && !matches!(answer, Err(at) if at.elapsed() > Warnings::RECHECK)
            });
            for member in members.into_iter().filter(|member| *member != self.member) {
                if !known.contains_key(&member) {
                    let difference = self.difference(&to, &member).await.map_err(|fault| {
                        tracing::debug!("cannot ask what {member} subscribes to: {}", fault.text);
                        Instant::now()
                    });
                    known.insert(member.clone(), difference);
                }
                if let Some(Ok(Some(difference))) = known.get(&member) {
                    warnings.report(difference);
                }
            }
        }
    }

    async fn difference(&self, to: &Master, member: &str) -> Answer<Option<String>> {
        let (who, theirs) = self.subscriptions_of(to, member).await?;
        let of_topic = |topic: &str| {
            let ours = self.expression(topic).1;
            let Some(theirs) = theirs.iter().find(|one| one.topic == topic) else {
                return Some(format!(
                    "does not subscribe to {topic}, and nobody reads its share of those queues"
                ));
            };
            let theirs = theirs.sub_string.as_deref().unwrap_or_default();
            let differs = terms(theirs) != terms(&ours);
            differs.then(|| format!("takes `{theirs:.200}` from {topic}, and this member takes `{ours}`"))
        };
        let extra = || {
            let is_extra = |one: &&Subscription| !self.subscriptions.names().any(|ours| **ours == one.topic);
            let topic = &theirs.iter().find(is_extra)?.topic;
            Some(format!(
                "also subscribes to {topic:.200}, and nobody reads this member's share of those queues"
            ))
        };
        let what = self.subscriptions.topics.iter().find_map(|topic| of_topic(&topic.name)).or_else(extra);
        Ok(what.map(|what| {
            format!(
                "members of group {} disagree, so messages can be skipped or stall: {who} {what}; pause every member before \
                 changing a subscription",
                self.name
            )
        }))
    }

    /// Where the broker does not pass the question on, its own table has the newest member's subscriptions.
    async fn subscriptions_of<'a>(
        &self,
        to: &Master,
        member: &'a str,
    ) -> Answer<(&'a str, Vec<Subscription>)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct RunningInfo {
            subscription_set: Vec<Subscription>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Connections {
            subscription_table: BTreeMap<String, Subscription>,
        }
        // The broker waits 10 s for a member that is frozen, which is too long for the control lane.
        let ask = self.command(code::RUNNING_INFO).with("clientId", member).with("jstackEnable", false);
        let response = self.pulls.ask(to, ask).await?;
        if !response.is_forbidden() && response.code() != super::wire::status::NOT_SUPPORTED {
            return Ok((member, response.success()?.json::<RunningInfo>()?.subscription_set));
        }
        let table =
            self.pulls.ask(to, self.command(code::CONNECTIONS)).await?.success()?.json::<Connections>()?;
        Ok(("another member", table.subscription_table.into_values().collect()))
    }
}

/// The tags of an expression, in any order. None stands for all.
fn terms(expression: &str) -> BTreeSet<&str> {
    expression.split("||").map(str::trim).filter(|term| !["", "*"].contains(term)).collect()
}
