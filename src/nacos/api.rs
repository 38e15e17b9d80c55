//! Nacos's HTTP Open API. 1.x and 2.x serve only v1, and from 3.2 there is only v3.

use std::time::{Duration, Instant};

use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use crate::config::{self, Url};
use crate::error::{Context, Error, Result};
use crate::http;

const TIMEOUT: Duration = Duration::from_millis(1500);
/// A password hash is slow on purpose.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(8);
/// Servers lock a user out after many failed logins.
const LOGIN_PAUSE: Duration = Duration::from_secs(10);
/// What a beat answers for an instance that the server does not have, in v1 and in v3.
const UNKNOWN_INSTANCE: [i64; 2] = [20404, 21003];

pub(super) struct Api {
    config: config::Nacos,
    /// The first is the one that answered last.
    servers: Vec<(Url, reqwest::Client)>,
    is_v3: bool,
    /// The token or the refusal, and until when it stands.
    login: Option<(Result<String>, Instant)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Call {
    List,
    Read,
    Beat,
    Register { enabled: bool },
    Deregister,
}

type Fields = Vec<(&'static str, String)>;

impl Api {
    pub fn new(config: &config::Nacos) -> Result<Self> {
        let servers = config.servers().into_iter().map(|url| http::client(&url).map(|client| (url, client)));
        Ok(Self {
            servers: servers.collect::<Result<_>>()?,
            config: config.clone(),
            is_v3: false,
            login: None,
        })
    }

    /// Whether this instance is listed, and how many are. One that is offline never is.
    pub async fn list(&mut self) -> Result<(bool, usize)> {
        let answer = self.call(Call::List).await?;
        let hosts = answer[if self.is_v3 { "data" } else { "hosts" }].as_array();
        let hosts = hosts.ok_or_else(|| Error::failed("its answer is not a list of instances"))?;
        let is_this = |host: &Value| {
            (host["ip"] == self.config.ip && host["port"] == self.config.port && host["enabled"] != false)
                && host["clusterName"].as_str().is_none_or(|cluster| cluster == self.config.cluster())
        };
        Ok((hosts.iter().any(is_this), hosts.len()))
    }

    /// Whether the server has this instance, online or not. Only v1 lets a client ask.
    pub async fn exists(&mut self) -> Result<Option<bool>> {
        if self.is_v3 {
            return Ok(None);
        }
        Ok(self.call(Call::Read).await?.as_bool())
    }

    /// False if the server does not have this instance.
    pub async fn beat(&mut self) -> Result<bool> {
        Ok(!self.call(Call::Beat).await?["code"]
            .as_i64()
            .is_some_and(|code| UNKNOWN_INSTANCE.contains(&code)))
    }

    pub async fn register(&mut self, enabled: bool) -> Result<()> {
        self.call(Call::Register { enabled }).await.map(drop)
    }

    pub async fn deregister(&mut self) -> Result<()> {
        self.call(Call::Deregister).await.map(drop)
    }

    async fn call(&mut self, call: Call) -> Result<Value> {
        let mut faults = Vec::new();
        for _ in 0..self.servers.len() {
            match self.call_first(call).await {
                Ok(answer) => return Ok(answer),
                Err(error) => faults.push(format!("{}: {error}", self.servers[0].0.address())),
            }
            self.servers.rotate_left(1);
        }
        Err(Error::failed(faults.join("; ")))
    }

    async fn call_first(&mut self, call: Call) -> Result<Value> {
        let (mut status, mut text) = self.attempt(call).await?;
        if call != Call::Read && is_unserved(status) {
            self.is_v3 = !self.is_v3;
            (status, text) = self.attempt(call).await?;
        }
        if is_denied(status) && self.login.take_if(|(token, _)| token.is_ok()).is_some() {
            (status, text) = self.attempt(call).await?;
        }
        let answer: Value = serde_json::from_str(&text).unwrap_or_default();
        let code = answer["code"].as_i64().unwrap_or(0);
        match (call, status.as_u16()) {
            (Call::Read, 200) => Ok(true.into()),
            // r-nacos answers 500.
            (Call::Read, 404 | 500) => Ok(false.into()),
            (Call::Read, 410) => Ok(Value::Null),
            (Call::Beat, _) if UNKNOWN_INSTANCE.contains(&code) => Ok(answer),
            (_, 200) if code == 0 || !self.is_v3 => Ok(answer),
            _ if is_denied(status)
                && let Some((Err(refusal), _)) = &self.login =>
            {
                Err(refusal.clone())
            }
            _ if is_denied(status) => Err(Error::failed(format!(
                "HTTP {status}; check `username`, `password` and the user's rights"
            ))),
            _ => Err(Error::failed(format!("HTTP {status}: {:.200}", self.without_secrets(text)))),
        }
    }

    /// An error page may quote the request.
    fn without_secrets(&self, text: String) -> String {
        let token = self.login.iter().filter_map(|(token, _)| token.as_ref().ok());
        token.chain(&self.config.password).fold(text, |text, secret| text.replace(secret, "***"))
    }

    async fn attempt(&mut self, call: Call) -> Result<(StatusCode, String)> {
        let token = self.token().await?;
        let (method, path, mut fields) = self.describe(call);
        fields.extend(token.map(|token| ("accessToken", token)));
        send(self.request(method, path).query(&fields)).await
    }

    fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        let (Url(server), client) = &self.servers[0];
        let mut url = server.clone();
        let of_url = Some(server.path()).filter(|root| !root.trim_matches('/').is_empty());
        let root = self.config.context_path.as_deref().or(of_url).unwrap_or("nacos").trim_matches('/');
        url.set_path(format!("{root}/{path}").trim_start_matches('/'));
        client.request(method, url).timeout(TIMEOUT)
    }

    fn describe(&self, call: Call) -> (Method, &'static str, Fields) {
        let (config, pick) = (&self.config, |v1, v3| if self.is_v3 { v3 } else { v1 });
        let service = if self.is_v3 {
            config.service.clone()
        } else {
            format!("{}@@{}", config.group(), config.service)
        };
        let mut fields = vec![
            ("serviceName", service),
            ("groupName", config.group().into()),
            ("clusterName", config.cluster().into()),
        ];
        fields.extend(config.namespace.clone().map(|namespace| ("namespaceId", namespace)));
        if call == Call::List {
            fields.extend([("clusters", config.cluster().into()), ("healthyOnly", "false".into())]);
            return (Method::GET, pick("v1/ns/instance/list", "v3/client/ns/instance/list"), fields);
        }
        fields.extend([
            ("ip", config.ip.clone()),
            ("port", config.port.to_string()),
            ("ephemeral", "true".into()),
        ]);
        let path = pick("v1/ns/instance", "v3/client/ns/instance");
        match call {
            Call::Beat if self.is_v3 => {
                (Method::POST, path, [fields, vec![("heartBeat", "true".into())]].concat())
            }
            Call::Beat => (Method::PUT, "v1/ns/instance/beat", fields),
            Call::Register { enabled } => {
                fields.extend([
                    ("enabled", enabled.to_string()),
                    ("metadata", json!(config.metadata).to_string()),
                ]);
                (Method::POST, path, fields)
            }
            Call::Deregister => (Method::DELETE, path, fields),
            // 1.x reads the cluster from this one.
            Call::Read | Call::List => {
                (Method::GET, path, [fields, vec![("cluster", config.cluster().into())]].concat())
            }
        }
    }

    /// None also if the login is refused: a server with authentication off needs none, and may have no users.
    async fn token(&mut self) -> Result<Option<String>> {
        let (Some(user), Some(password)) = (&self.config.username, &self.config.password) else {
            return Ok(None);
        };
        if let Some((token, _)) = self.login.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(token.clone().ok());
        }
        let log_in = |path| {
            send(
                self.request(Method::POST, path)
                    .timeout(LOGIN_TIMEOUT)
                    .form(&[("username", user), ("password", password)]),
            )
        };
        let (status, text) = match log_in("v1/auth/login").await? {
            (status, _) if is_unserved(status) => log_in("v3/auth/user/login").await?,
            answer => answer,
        };
        let answer: Value = serde_json::from_str(&text).unwrap_or_default();
        let (token, life) = match answer["accessToken"].as_str() {
            Some(token) => (
                Ok(token.to_owned()),
                Duration::from_secs(answer["tokenTtl"].as_u64().unwrap_or(600).min(86_400)) / 2,
            ),
            // It is starting, or a gateway cannot reach it.
            None if status.as_u16() > 500 => {
                return Err(Error::failed(format!("HTTP {status} to the login")));
            }
            None => (
                Err(Error::failed(format!(
                    "it refused the login (HTTP {status}); check `username` and `password`"
                ))),
                LOGIN_PAUSE,
            ),
        };
        self.login = Some((token.clone(), Instant::now() + life));
        Ok(token.ok())
    }
}

async fn send(request: reqwest::RequestBuilder) -> Result<(StatusCode, String)> {
    http::exchange(request).await.context("no answer")
}

fn is_unserved(status: StatusCode) -> bool {
    matches!(status.as_u16(), 404 | 410 | 501)
}

fn is_denied(status: StatusCode) -> bool {
    matches!(status.as_u16(), 401 | 403)
}
