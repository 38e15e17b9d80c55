//! Compares what a program's listeners subscribe to with the file, and says which lines to change.

use super::Gateway;
use super::clients::{Clients, Registration};
use crate::broker::rocketmq::wire::heartbeat::{Selector, SubscriptionData};
use crate::config::{self, quote};

/// A consumer with a listener, under the names that the broker knows.
pub(super) struct Expected {
    pub name: String,
    pub config: config::Consumer,
    pub group: String,
    /// One for each of its topics.
    pub subscriptions: Vec<usize>,
    pub selector: Selector,
}

impl Gateway {
    /// Why the listener must get no message, as long as the file or the program stays as it is.
    pub(super) fn difference(&self, expected: &Expected, clients: &Clients) -> Option<String> {
        let all: Vec<&Registration> = clients.registrations().map(|(_, registration)| registration).collect();
        let (own, others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|one| one.data.group_name == expected.group);
        let topics = || expected.subscriptions.iter().map(|index| &self.subscriptions[*index].topic);

        let of_group = own.iter().find_map(|registration| self.difference_of_group(expected, registration));
        let of_topics = || {
            topics().find_map(|topic| {
                let mut readers = own.iter().filter_map(|one| Some((one, one.data.subscription(topic)?))).peekable();
                if readers.peek().is_none() && !own.is_empty() {
                    return Some(format!(
                        "the program does not subscribe to {topic} in group {}; remove that topic from `consumers.{}`",
                        expected.group, expected.name
                    ));
                }
                readers.find_map(|(registration, subscription)| difference_of_topic(expected, registration, subscription))
            })
        };
        let of_others = || {
            let readers = others
                .iter()
                .flat_map(|one| topics().filter_map(move |topic| Some((one, one.data.subscription(topic)?))));
            let mut strangers =
                readers.filter(|(one, read)| self.subscription(&one.data.group_name, &read.topic).is_none());
            strangers
                .next()
                .map(|(stranger, subscription)| self.describe_stranger(expected, stranger, subscription))
        };
        of_group.or_else(of_topics).or_else(of_others)
    }

    fn difference_of_group(&self, expected: &Expected, registration: &Registration) -> Option<String> {
        let (name, group) = (&expected.name, &expected.group);
        if let Some(kind) = registration.data.other_kind() {
            return Some(format!(
                "in the program, group {group} is {kind}, which cannot be supervised; remove `consumers.{name}`"
            ));
        }
        let extra =
            registration.data.subscriptions().find(|one| self.subscription(group, &one.topic).is_none())?;
        Some(format!(
            "the program also subscribes to {:.200} in group {group}; {}",
            extra.topic,
            self.advice_to_add(expected, registration, extra)
        ))
    }

    /// For a group that the file does not name, and that would see only the virtual queues of a supervised topic.
    fn describe_stranger(
        &self,
        expected: &Expected,
        stranger: &Registration,
        read: &SubscriptionData,
    ) -> String {
        let advice = match stranger.data.other_kind() {
            Some(kind) => format!(
                "it is {kind}, which cannot be supervised, so give it the real name servers in the program"
            ),
            None => self.advice_to_add(expected, stranger, read),
        };
        format!(
            "group {:.200} also reads {} in the program, and would get nothing; {advice}",
            stranger.data.group_name, read.topic
        )
    }

    fn advice_to_add(
        &self,
        expected: &Expected,
        registration: &Registration,
        read: &SubscriptionData,
    ) -> String {
        let prefix = self.broker.prefix();
        let bare = |name: &str| quote(name.strip_prefix(&prefix).unwrap_or(name));
        let resource = &self.subscriptions[expected.subscriptions[0]].resource;
        format!(
            "add a consumer with `{{broker: {}, topic: {}, group: {}, {}, handler: {{listener: {resource}}}}}`, and restart",
            expected.config.broker,
            bare(&read.topic),
            bare(&registration.data.group_name),
            read.selector().yaml()
        )
    }
}

pub(super) fn difference_of_topic(
    expected: &Expected,
    registration: &Registration,
    read: &SubscriptionData,
) -> Option<String> {
    let (Expected { name, config, selector, .. }, theirs) = (expected, read.selector());
    let most = registration.batch_size().unwrap_or(usize::MAX);
    let starts_at_time = registration.data.consume_from_where == "CONSUME_FROM_TIMESTAMP";
    let (what, change) = if theirs != *selector {
        let what = format!(
            "takes `{}` from {}, and the file has `{}`",
            theirs.expression(),
            read.topic,
            selector.expression()
        );
        (what, format!("write `{}` in place of the present `tags` or `filter`", theirs.yaml()))
    } else if registration.is_orderly && !config.keeps_order() {
        ("is orderly".into(), "add `ordered: true`, or `order_by`".into())
    } else if config.batch_size() > most {
        let what = format!("takes at most {most} messages at once");
        (what, format!("write `batch: {most}`, unless you raise `consumeMessageBatchMaxSize` in the program"))
    } else if starts_at_time && config.listener().is_some_and(|listener| listener.chooses_start) {
        ("starts a new group from a time".into(), "add that time as `start_from`".into())
    } else {
        return None;
    };
    Some(format!("the listener {what}; under `consumers.{name}`, {change}, and run `mqrun reload`"))
}
