//! The `brokers` section.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::values::check_address;
use super::wrong;
use crate::error::Result;

/// The broker that always exists: SQLite in the state folder.
pub(crate) const LOCAL: &str = "local";

#[derive(Clone, PartialEq, Deserialize)]
pub(crate) struct Broker {
    /// RocketMQ's name servers, or its proxy: `host:port`, separated by `;`.
    rocketmq: String,
    /// The ACL's user.
    pub access_key: Option<String>,
    /// The ACL's secret.
    pub secret_key: Option<String>,
    /// Put before topics and groups, as `namespace%name`.
    pub namespace: Option<String>,
    /// Sent with each request, as the Java client's `namespaceV2` is.
    pub namespace_v2: Option<String>,
    /// `true`, or the files to use. The server's certificate is always checked.
    pub tls: Option<Tls>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename = "Tls|enabled")]
pub(crate) struct Tls {
    #[serde(default = "yes")]
    pub enabled: bool,
    /// The authorities to trust, in PEM. Default: the system's.
    pub ca: Option<PathBuf>,
    /// A client certificate, in PEM.
    pub cert: Option<PathBuf>,
    /// Its private key, in PEM.
    pub key: Option<PathBuf>,
}

fn yes() -> bool {
    true
}

impl Broker {
    pub fn name_servers(&self) -> impl Iterator<Item = &str> {
        let addresses = self.rocketmq.split([';', ',']).map(str::trim).filter(|address| !address.is_empty());
        addresses.map(|address| address.strip_prefix("http://").unwrap_or(address))
    }

    pub(super) fn check(&mut self, folder: &Path) -> Result<()> {
        if self.name_servers().next().is_none() {
            return wrong("rocketmq", "expected `host:port`");
        }
        self.name_servers().try_for_each(check_address).or_else(|why| wrong("rocketmq", why))?;
        // `${NAME:-}` leaves a setting out.
        for setting in
            [&mut self.access_key, &mut self.secret_key, &mut self.namespace, &mut self.namespace_v2]
        {
            setting.take_if(|text| text.is_empty());
        }
        if self.access_key.is_some() != self.secret_key.is_some() {
            return wrong("access_key", "give both `access_key` and `secret_key`, or neither");
        }
        if self.namespace.is_none() {
            // As the Java client does for Alibaba Cloud's endpoints.
            let instance = self.name_servers().find(|address| address.starts_with("MQ_INST_"));
            self.namespace =
                instance.and_then(|address| address.split_once('.')).map(|(id, _)| id.to_owned());
        }
        self.tls.take_if(|tls| !tls.enabled);
        let Some(tls) = &mut self.tls else { return Ok(()) };
        if tls.cert.is_some() != tls.key.is_some() {
            return wrong("tls", "give both `cert` and `key`, or neither");
        }
        for (key, file) in [("tls.ca", &mut tls.ca), ("tls.cert", &mut tls.cert), ("tls.key", &mut tls.key)] {
            let Some(file) = file else { continue };
            *file = folder.join(&file);
            if let Err(error) = std::fs::File::open(&file) {
                return wrong(key, format_args!("cannot read {}: {error}", file.display()));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("rocketmq", &self.rocketmq).finish_non_exhaustive()
    }
}
