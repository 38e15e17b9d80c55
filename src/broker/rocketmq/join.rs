//! Joins a group, once it is clear that the broker would lose none of its messages.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde::Deserialize;
use serde_json::json;

use super::group::Group;
use super::member::call::{Answer, Fault, Master};
use super::wire::{Command, code, status};
use crate::config::StartFrom;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GroupSettings {
    retry_queue_nums: i32,
}

impl Group {
    pub async fn join(&self, to: &Master, first: bool) -> Answer<()> {
        // First, so that a member that cannot consume is given no queues.
        self.check_can_consume(to, first).await?;
        let from = match self.subscriptions.consumers[0].start_from {
            StartFrom::First => "CONSUME_FROM_FIRST_OFFSET",
            StartFrom::Last | StartFrom::LastUnlessRecent => "CONSUME_FROM_LAST_OFFSET",
            StartFrom::Time(_) => "CONSUME_FROM_TIMESTAMP",
        };
        let consumer = json!({
            "groupName": self.name, "consumeType": "CONSUME_PASSIVELY", "messageModel": if self.own_offsets.is_some() { "BROADCASTING" } else { "CLUSTERING" }, "consumeFromWhere": from,
            "subscriptionDataSet": self.all_subscriptions(), "unitMode": false,
        });
        let body = json!({"clientID": self.member, "consumerDataSet": [consumer], "producerDataSet": []});
        self.insist(to, Command::new(code::HEARTBEAT).with_body(body.to_string())).await.map(drop)
    }

    pub async fn check_can_consume(&self, to: &Master, first: bool) -> Answer<()> {
        // The server would log each further request that it refuses.
        if first || !self.said_unchecked.load(Relaxed) {
            self.check_group(to, first).await?;
        }
        for topic in self.subscriptions.names().filter(|topic| first && self.expression(topic).0 == "SQL92") {
            self.check_filter(to, topic).await?;
        }
        Ok(())
    }

    /// A pull with a filter that does not compile gets every message.
    async fn check_filter(&self, to: &Master, topic: &str) -> Answer<()> {
        let body = json!({"clientId": self.member, "group": self.name, "subscriptionData": self.subscription(topic)});
        let response =
            self.control.ask(to, Command::new(code::CHECK_FILTER).with_body(body.to_string())).await?;
        let why = |fault: Fault| Fault::refused(format_args!("it refuses the filter: {}", fault.text));
        response.success().map(drop).map_err(why)
    }

    /// A heartbeat succeeds even for a group that the broker will not create, and a send-back even
    /// for one with no retry queues.
    pub async fn check_group(&self, to: &Master, first: bool) -> Answer<()> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Groups {
            subscription_group_table: BTreeMap<String, GroupSettings>,
        }

        let mut response = self.control.ask(to, Command::new(code::GROUP).with("group", &self.name)).await?;
        if response.code() == status::NOT_SUPPORTED && !response.is_from_version_5() {
            // 4.9 can only list every group, which may take megabytes.
            if !first {
                return Ok(());
            }
            response = self.control.ask(to, Command::new(code::ALL_GROUPS)).await?;
        }
        let settings = match response.code() {
            status::SUCCESS if response.is_from_version_5() => Some(response.json::<GroupSettings>()?),
            // A group that is not there yet is made with the defaults, or else its pulls are refused.
            status::SUCCESS => response.json::<Groups>()?.subscription_group_table.remove(&self.name),
            status::NOT_SUPPORTED | status::NO_PERMISSION => {
                if !self.said_unchecked.swap(true, Relaxed) {
                    tracing::info!(
                        "broker {} does not show the group's settings; its retryQueueNums must not be 0",
                        to.name
                    );
                }
                None
            }
            _ => {
                let fault = response.refusal();
                return Err(Fault {
                    text: format!(
                        "it does not have group {}, or will not create it: {}",
                        self.name, fault.text
                    ),
                    ..fault
                });
            }
        };
        self.check_retry_queues(to, settings.map_or(1, |settings| settings.retry_queue_nums)).await
    }

    /// The broker spreads retries over `count` queues, and never widens a retry topic that it has made.
    async fn check_retry_queues(&self, to: &Master, count: i32) -> Answer<()> {
        let (group, topic) = (&self.name, &self.subscriptions.retry_topic);
        let why = match count {
            ..=0 => "the broker would drop its retries and dead letters; set it to 1 with `mqadmin updateSubGroup -q 1`".into(),
            1 => return Ok(()),
            _ => {
                // The source reports name servers that are down, which is no reason to leave the group.
                let shares = self.broker.name_servers.route(topic).await.ok().flatten().unwrap_or_default();
                if !shares.iter().any(|share| share.broker == to.name && share.readable < count) {
                    return Ok(());
                }
                format!("some retries would go to queues that {topic} lacks; run `mqadmin updateTopic -t {topic} -r {count} -w {count}`")
            }
        };
        Err(Fault::refused(format_args!("group {group} has retryQueueNums {count}, so {why}")))
    }
}
