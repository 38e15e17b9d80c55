//! The `alerts` and `metrics` sections.

use serde::{Deserialize, Serialize};

use super::values::{HumanDuration, Url, check_address};
use super::{exactly_one, wrong};
use crate::error::Result;

const MAX_ALERTS: usize = 16;
/// Failures are counted for each attempt up to this one.
pub(crate) const MAX_ALERT_RETRIES: u32 = 1000;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename = "Metrics|listen")]
pub(crate) struct Metrics {
    /// The `host:port` for /metrics, /healthz, /readyz and /startupz.
    pub listen: String,
}

#[derive(Clone, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(default)]
pub(crate) struct Alert {
    /// A DingTalk robot's URL.
    dingtalk: Option<Url>,
    /// A Feishu or Lark bot's URL.
    feishu: Option<Url>,
    /// A WeCom robot's URL.
    wecom: Option<Url>,
    /// A Slack incoming webhook's URL.
    slack: Option<Url>,
    /// A URL that gets mqrun's own JSON.
    webhook: Option<Url>,
    /// Signs each alert, on DingTalk and Feishu.
    pub secret: Option<String>,
    /// Starts each alert. It can hold a robot's keyword.
    pub title: String,
    /// What to tell of. Default: all.
    pub on: Vec<Occasion>,
    /// The least time between two alerts. What happens meanwhile is folded into the next.
    pub every: HumanDuration,
    /// For `retries`: how many retries of one message must fail.
    pub retries: u32,
    /// For `stalled`: how long nothing must have moved.
    pub stalled: HumanDuration,
    /// For `lag`: how many messages must wait.
    pub lag: u64,
    /// For `outbox`: how many rows must wait.
    pub outbox: u64,
    /// Whether to show the start of a message's body.
    pub bodies: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Occasion {
    Forced,
    Dead,
    Retries,
    Stalled,
    Lag,
    Resource,
    Outbox,
    Warning,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Service {
    DingTalk,
    Feishu,
    WeCom,
    Slack,
    Webhook,
}

impl Default for Alert {
    fn default() -> Self {
        use Occasion::*;
        Self {
            dingtalk: None,
            feishu: None,
            wecom: None,
            slack: None,
            webhook: None,
            secret: None,
            title: "mqrun".into(),
            on: vec![Forced, Dead, Retries, Stalled, Lag, Resource, Outbox, Warning],
            every: HumanDuration::secs(10),
            retries: 3,
            stalled: HumanDuration::secs(300),
            lag: 10_000,
            outbox: 100,
            bodies: false,
        }
    }
}

impl Alert {
    fn urls(&self) -> [(&'static str, Service, &Option<Url>); 5] {
        [
            ("dingtalk", Service::DingTalk, &self.dingtalk),
            ("feishu", Service::Feishu, &self.feishu),
            ("wecom", Service::WeCom, &self.wecom),
            ("slack", Service::Slack, &self.slack),
            ("webhook", Service::Webhook, &self.webhook),
        ]
    }

    /// Some once it is checked.
    pub fn target(&self) -> Option<(Service, &Url)> {
        self.urls().into_iter().find_map(|(_, service, url)| Some((service, url.as_ref()?)))
    }

    fn check(&mut self, at: &str) -> Result<()> {
        exactly_one(at, self.urls().map(|(key, _, url)| (key, url.is_some())))?;
        self.secret.take_if(|secret| secret.is_empty());
        // Both take 20 messages a minute, and DingTalk then refuses all for ten minutes.
        let shortest =
            HumanDuration::secs(if self.dingtalk.is_some() || self.wecom.is_some() { 4 } else { 1 });
        let (key, why) = if self.secret.is_some() && self.dingtalk.is_none() && self.feishu.is_none() {
            ("secret", "this is only for `dingtalk` and `feishu`".into())
        } else if self.every.0 < shortest.0 {
            ("every", format!("this service's limits need at least {shortest}"))
        } else if self.retries >= MAX_ALERT_RETRIES {
            ("retries", format!("must be below {MAX_ALERT_RETRIES}"))
        } else if self.title.len() > 200 {
            ("title", "it may have 200 bytes at most".into())
        } else if self.on.is_empty() {
            ("on", "it is empty; leave it out to be told of everything".into())
        } else {
            return Ok(());
        };
        wrong(format_args!("{at}.{key}"), why)
    }
}

pub(super) fn check(alerts: &mut [Alert], metrics: Option<&Metrics>) -> Result<()> {
    if alerts.len() > MAX_ALERTS {
        return wrong("alerts", format_args!("the limit is {MAX_ALERTS}"));
    }
    alerts.iter_mut().enumerate().try_for_each(|(index, alert)| alert.check(&format!("alerts[{index}]")))?;
    metrics
        .map_or(Ok(()), |metrics| check_address(&metrics.listen))
        .or_else(|why| wrong("metrics.listen", why))
}

impl std::fmt::Debug for Alert {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Alert").field("to", &self.target()).finish_non_exhaustive()
    }
}
