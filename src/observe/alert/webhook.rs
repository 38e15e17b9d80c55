//! Each chat service's own format, signature and way to say no.

use std::fmt;
use std::time::{Duration, SystemTime};

use base64::Engine;
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};

use super::rules::Note;
use crate::config::{self, Service, Url};
use crate::error::{Context, Error, Result};
use crate::http;
use crate::text::{epoch_millis, printable};

const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Webhook {
    service: Service,
    url: Url,
    secret: Option<String>,
    title: String,
    host: String,
    client: reqwest::Client,
}

impl Webhook {
    pub fn new(config: &config::Alert) -> Result<Self> {
        let (service, url) = config.target().ok_or_else(|| Error::invalid("an alert has no URL"))?;
        // These services are on the internet, which may be behind a proxy.
        let client = http::builder(url).timeout(TIMEOUT).build().context("cannot set up HTTP")?;
        let (secret, title) = (config.secret.clone(), config.title.clone());
        Ok(Self { service, url: url.clone(), secret, title, host: crate::identity::host(), client })
    }

    /// The bytes of notes in one alert. It leaves room for the title and for JSON's escapes.
    pub(super) fn room(&self) -> usize {
        if self.service == Service::WeCom { 1600 } else { 8000 }
    }

    pub async fn trial(&self) -> Result<()> {
        self.post("this is a trial, and nothing is wrong", &[]).await
    }

    pub(super) async fn send(&self, notes: &[Note]) -> Result<()> {
        self.post(&notes.iter().map(|note| note.text.as_str()).collect::<Vec<_>>().join("\n"), notes).await
    }

    async fn post(&self, lines: &str, notes: &[Note]) -> Result<()> {
        let (text, mut url) = (format!("{} on {}\n{lines}", self.title, self.host), self.url.0.clone());
        let mut body = match self.service {
            Service::DingTalk | Service::WeCom => json!({"msgtype": "text", "text": {"content": text}}),
            Service::Feishu => json!({"msg_type": "text", "content": {"text": text}}),
            Service::Slack => {
                json!({"text": text.replace('&', "&amp;"), "mrkdwn": false, "unfurl_links": false})
            }
            Service::Webhook => json!({"text": text, "host": self.host, "alerts": notes}),
        };
        let millis = epoch_millis(SystemTime::now());
        match (&self.secret, self.service) {
            (Some(secret), Service::DingTalk) => {
                let sign = sign(secret, &format!("{millis}\n{secret}"))?;
                url.query_pairs_mut()
                    .append_pair("timestamp", &millis.to_string())
                    .append_pair("sign", &sign);
            }
            (Some(secret), _) => {
                let seconds = (millis / 1000).to_string();
                (body["sign"], body["timestamp"]) =
                    (sign(&format!("{seconds}\n{secret}"), "")?.into(), seconds.into());
            }
            _ => {}
        }
        let request = self.client.post(url).header("content-type", "application/json; charset=utf-8");
        let (status, answer) = http::exchange(request.body(body.to_string())).await.context("no answer")?;
        let refusal = if status.is_success() {
            self.refusal(&answer)
        } else {
            Some(format!("HTTP {status}: {answer}"))
        };
        refusal.map_or(Ok(()), |why| {
            let text = format!("it refused the alert: {:.300}", printable(&self.masked(why)));
            Err(if self.is_about_text(status, &answer) {
                Error::permanent(text)
            } else {
                Error::failed(text)
            })
        })
    }

    /// Whether the service would refuse this text again, and may take another.
    fn is_about_text(&self, status: reqwest::StatusCode, answer: &str) -> bool {
        let code = serde_json::from_str::<Value>(answer).ok().and_then(|fields| fields["errcode"].as_i64());
        matches!(status.as_u16(), 400 | 413 | 422)
            || (self.service == Service::DingTalk && matches!(code, Some(430_101..=430_104 | 460_101)))
    }

    /// Three of the services say no with HTTP 200.
    fn refusal(&self, answer: &str) -> Option<String> {
        let (code, why) = match self.service {
            Service::DingTalk | Service::WeCom => ("errcode", "errmsg"),
            Service::Feishu => ("code", "msg"),
            Service::Slack | Service::Webhook => return None,
        };
        let fields: Value = serde_json::from_str(answer).unwrap_or_default();
        let hint = match fields[code].as_i64() {
            Some(0) => return None,
            None => return Some(format!("its answer has no `{code}`; check the URL")),
            Some(310_000 | 19_021 | 19_024) => {
                "; check `secret`, the clock, and that `title` holds the robot's keyword"
            }
            Some(300_005 | 400_101 | 93_000 | 19_001) => "; check the URL's token",
            Some(410_100 | 130_101 | 45_009 | 11_232) => {
                "; instances share the robot's limit, so lengthen `every`"
            }
            Some(_) => "",
        };
        Some(format!("{} ({code} {}){hint}", fields[why].as_str().unwrap_or_default(), fields[code]))
    }

    /// An answer may quote the URL, whose path or query is the token.
    fn masked(&self, text: String) -> String {
        let rest = [self.url.0.path(), self.url.0.query().unwrap_or_default()].into_iter();
        let parts = rest.flat_map(|part| part.split(['/', '&', '='])).filter(|part| part.len() >= 8);
        parts.chain(self.secret.as_deref()).fold(text, |text, secret| text.replace(secret, "***"))
    }
}

fn sign(key: &str, text: &str) -> Result<String> {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(key.as_bytes()).context("cannot sign")?;
    Ok(base64::prelude::BASE64_STANDARD.encode(mac.chain_update(text).finalize().into_bytes()))
}

impl fmt::Display for Webhook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {}", self.service, self.url.address())
    }
}
