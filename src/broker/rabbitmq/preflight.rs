//! Finds out, before a message fails, whether its retry or dead letter could be stored and kept.

use lapin::Connection;
use serde_json::Value;

use super::RabbitMq;
use super::side_queue::SideQueue;
use crate::config::{self, Url};
use crate::error::{Context, Error, Result};
use crate::http;

impl RabbitMq {
    /// What would stall or drop this consumer's failed messages.
    pub(super) async fn preflight(&self, connection: &Connection, config: &config::Consumer) -> Vec<String> {
        let mut queues = vec![SideQueue::Dead(config.topic().clone())];
        if !config.keeps_order() && config.allows_retry(1) {
            queues.push(SideQueue::for_backoff(config.topic(), config.backoff(1)));
        }
        let mut warnings = Vec::new();
        for queue in &queues {
            let checked = async {
                let stall = "failed messages will stall the consumer";
                warnings.extend(queue.ensure(connection).await.map_err(|error| error.within(stall))?);
                let Some(management) = &self.management else { return Ok(()) };
                let described = self.describe(management, &queue.name()).await;
                let described =
                    described.map_err(|error| error.within("cannot read policies from `management`"))?;
                warnings.extend(harm(queue, &described));
                Ok::<_, Error>(())
            };
            // The session reports a connection that is lost.
            if let Err(error) = checked.await
                && connection.status().connected()
            {
                warnings.push(error.to_string());
            }
        }
        warnings
    }

    /// Only the management API shows policies.
    pub(super) async fn describe(&self, management: &Url, queue: &str) -> Result<Value> {
        let ((account, authorities), mut url) = (self.dialer.account(), management.0.clone());
        let not_a_base = |()| Error::invalid("its URL cannot have a path");
        url.path_segments_mut().map_err(not_a_base)?.pop_if_empty().extend([
            "api",
            "queues",
            &account.vhost,
            queue,
        ]);
        let authorities = reqwest::Certificate::from_pem_bundle(authorities.unwrap_or_default().as_bytes());
        let client = http::builder(management).no_proxy().tls_certs_merge(authorities.context("`tls.ca`")?);
        let mut request =
            client.build().context("cannot set up HTTP")?.get(url).timeout(super::link::TIMEOUT);
        if management.0.username().is_empty() {
            let user = &account.authority.userinfo;
            request = request.basic_auth(&user.username, Some(&user.password));
        }
        // The broker adds a queue's policy to its statistics every 5 s.
        for _ in 0..20 {
            let Some(request) = request.try_clone() else { break };
            let (status, answer) = http::exchange(request).await.context(management.address())?;
            if !status.is_success() {
                return Err(Error::failed(format!("{} answered HTTP {status}", management.address())));
            }
            let described: Value = serde_json::from_str(&answer).context("its answer is not JSON")?;
            if !described["effective_policy_definition"].is_null() {
                return Ok(described);
            }
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        }
        Err(Error::failed("it does not show them"))
    }
}

/// A delivery limit does none, as mqrun renews what it gives back. Nor does `expires`, or a TTL that shortens a wait.
fn harm(queue: &SideQueue, described: &Value) -> Option<String> {
    let policy = &described["effective_policy_definition"];
    let harmful = ["max-length", "max-length-bytes"].into_iter();
    let harmful = harmful.chain(matches!(queue, SideQueue::Dead(_)).then_some("message-ttl"));
    let keys: Vec<&str> = harmful.filter(|key| !policy[key].is_null()).collect();
    let names = ["policy", "operator_policy"].iter().filter_map(|kind| described[kind].as_str());
    (!keys.is_empty()).then(|| {
        format!(
            "the policy {} sets {} on {}, which can drop or refuse its messages; make its pattern leave that queue out",
            names.collect::<Vec<_>>().join(" or "),
            keys.join(" and "),
            queue.name()
        )
    })
}
