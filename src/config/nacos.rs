//! The `nacos` section.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::Deserialize;

use super::values::{Url, deserialize_from_text};
use super::wrong;
use crate::error::Result;

#[derive(Clone, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(schemars::JsonSchema))]
pub(crate) struct Nacos {
    /// `host:port` or a URL. Several are a list, or separated by commas. A bare host is tried on port 8848, and
    /// then on 80.
    server: Vec<Servers>,
    /// Where Nacos is on those servers, such as `/`. Default: the URL's path, or else `/nacos`.
    pub context_path: Option<String>,
    /// The service that this instance belongs to.
    pub service: String,
    /// This instance's address, as Nacos has it.
    pub ip: String,
    /// This instance's port, as Nacos has it.
    pub port: u16,
    /// The namespace's id. Default: public.
    pub namespace: Option<String>,
    /// The service's group. Default: `DEFAULT_GROUP`.
    group: Option<String>,
    /// The instance's cluster. Default: `DEFAULT`.
    cluster: Option<String>,
    /// To log in with.
    pub username: Option<String>,
    /// To log in with.
    pub password: Option<String>,
    /// Whether mqrun registers the instance, in place of the application.
    #[serde(default)]
    pub register: bool,
    /// Registered with it.
    #[serde(default)]
    pub metadata: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq)]
struct Servers(Vec<Url>);

impl FromStr for Servers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let urls = |server: &str| match server.split_at(server.find('/').unwrap_or(server.len())) {
            _ if server.contains("://") => vec![server.to_owned()],
            (host, path) if host.ends_with(']') || !host.contains(':') => {
                vec![format!("http://{host}:8848{path}"), format!("http://{server}")]
            }
            _ => vec![format!("http://{server}")],
        };
        text.split([',', ';'])
            .map(str::trim)
            .flat_map(urls)
            .map(|url| url.parse())
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

deserialize_from_text!(Servers);

impl Nacos {
    pub fn servers(&self) -> Vec<Url> {
        self.server.iter().flat_map(|servers| servers.0.clone()).collect()
    }

    pub fn group(&self) -> &str {
        self.group.as_deref().unwrap_or("DEFAULT_GROUP")
    }

    pub fn cluster(&self) -> &str {
        self.cluster.as_deref().unwrap_or("DEFAULT")
    }

    pub(super) fn check(&mut self) -> Result<()> {
        // `${NAME:-}` leaves a setting out.
        for setting in [
            &mut self.context_path,
            &mut self.namespace,
            &mut self.group,
            &mut self.cluster,
            &mut self.username,
            &mut self.password,
        ] {
            setting.take_if(|text| text.is_empty());
        }
        for (key, is_empty) in [
            ("server", self.server.is_empty()),
            ("service", self.service.is_empty()),
            ("ip", self.ip.is_empty()),
        ] {
            if is_empty {
                return wrong(format_args!("nacos.{key}"), "this is empty");
            }
        }
        if self.service.contains("@@") {
            return wrong("nacos.service", "give the group as `group`");
        }
        if self.username.is_some() != self.password.is_some() {
            return wrong("nacos.username", "give both `username` and `password`, or neither");
        }
        if !self.register && !self.metadata.is_empty() {
            return wrong("nacos.metadata", "this is only for `register: true`");
        }
        Ok(())
    }
}

impl std::fmt::Debug for Nacos {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Nacos").field("service", &self.service).finish_non_exhaustive()
    }
}
