//! The URLs of databases and brokers, which hold passwords.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::values::deserialize_from_text;

/// A server's URL. It is shown without its user, password and query.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Locator(pub reqwest::Url);

impl Locator {
    pub(super) fn parse(text: &str, schemes: &[&str]) -> Result<Self, String> {
        let hint = "in a password, write `/`, `?`, `#` and `@` as `%2F`, `%3F`, `%23` and `%40`";
        let expected = || format!("expected a URL that starts with {}://; {hint}", schemes.join(":// or "));
        let url = reqwest::Url::parse(text).map_err(|_| expected())?;
        // A password that was cut short would be shown as the port or the path.
        let is_cut =
            [Some(url.path()), url.query(), url.fragment()].iter().flatten().any(|part| part.contains('@'));
        if is_cut || !schemes.contains(&url.scheme()) || url.host().is_none() {
            return Err(expected());
        }
        Ok(Self(url))
    }
}

impl fmt::Display for Locator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = self.0.port().map(|port| format!(":{port}")).unwrap_or_default();
        write!(f, "{}://{}{port}{}", self.0.scheme(), self.0.host_str().unwrap_or_default(), self.0.path())
    }
}

impl fmt::Debug for Locator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AmqpUrl(pub Locator);

impl FromStr for AmqpUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Locator::parse(text, &["amqp", "amqps"]).map(Self)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SqlUrl {
    Sqlite(PathBuf),
    MySql(Locator),
    Postgres(Locator),
}

impl SqlUrl {
    pub(super) fn anchor(&mut self, folder: &Path) {
        if let Self::Sqlite(path) = self {
            *path = folder.join(&path);
        }
    }
}

impl FromStr for SqlUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some((_, rest)) =
            text.split_once(':').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("sqlite"))
        {
            let rest = rest.strip_prefix("//").unwrap_or(rest);
            let path = rest.strip_suffix("?mode=rwc").unwrap_or(rest);
            if path.is_empty() || path == ":memory:" || path.contains('?') {
                return Err("expected `sqlite://` and the path of a file, with no options".into());
            }
            return Ok(Self::Sqlite(percent_decode_str(path).decode_utf8_lossy().as_ref().into()));
        }
        let server = Locator::parse(text, &["mysql", "mariadb", "postgres", "postgresql", "sqlite"])?;
        Ok(if server.0.scheme().starts_with('m') { Self::MySql(server) } else { Self::Postgres(server) })
    }
}

impl fmt::Display for SqlUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(f),
            Self::MySql(server) | Self::Postgres(server) => server.fmt(f),
        }
    }
}

deserialize_from_text!(AmqpUrl, SqlUrl);
