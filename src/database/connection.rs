//! One connection, set up so that a frozen mqrun holds no lock for long, and so that none of its settings
//! reaches another program's connection through a pooler.

use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::any::{AnyArguments, AnyRow};
use sqlx::{AnyConnection, AssertSqlSafe, Connection as _};

use crate::config::SqlUrl;

pub(super) const BUSY_WAIT: Duration = Duration::from_secs(4);
/// The server ends a transaction whose client has been silent for this long.
const SILENCE_SECONDS: u32 = 5;
/// For a statement or a lock. It outlasts a silent holder, and ends before mqrun's own timeout.
const STATEMENT_SECONDS: u32 = 7;

pub(super) enum Connection {
    Sqlite(AnyConnection),
    MySql(AnyConnection),
    /// sqlx's `Any` sends a start-up parameter that PgBouncer refuses.
    #[cfg(feature = "postgres")]
    Postgres(Box<sqlx::PgConnection>, Route),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Direct,
    /// Each transaction may get another of the server's sessions, so nothing may outlast one.
    Pooled,
}

fn postgres_settings() -> [(&'static str, String); 6] {
    [
        // A queue's table is often all but empty when it is planned for, and large soon after.
        ("enable_seqscan", "off".into()),
        ("jit", "off".into()),
        // For single statements. A stricter one fails those that meet another member's.
        ("default_transaction_isolation", "read committed".into()),
        ("idle_in_transaction_session_timeout", format!("{SILENCE_SECONDS}s")),
        // For a client that stops reading in the middle of an answer.
        ("tcp_user_timeout", format!("{SILENCE_SECONDS}s")),
        ("statement_timeout", format!("{STATEMENT_SECONDS}s")),
    ]
}

impl Connection {
    pub async fn open(url: &SqlUrl) -> sqlx::Result<Self> {
        let (mut connection, settings) = match url {
            SqlUrl::Sqlite(path) => {
                let path = percent_encode(&path.as_os_str().as_bytes()[1..], NON_ALPHANUMERIC);
                let settings =
                    format!("PRAGMA busy_timeout = {}; PRAGMA synchronous = FULL", BUSY_WAIT.as_millis());
                (Self::Sqlite(AnyConnection::connect(&format!("sqlite:/{path}?mode=rwc")).await?), settings)
            }
            SqlUrl::MySql(server) => {
                // No gap locks, and each statement sees what others have committed.
                let settings = format!(
                    "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; \
                     SET SESSION innodb_lock_wait_timeout = {STATEMENT_SECONDS}, lock_wait_timeout = {STATEMENT_SECONDS}, \
                     net_read_timeout = {SILENCE_SECONDS}, net_write_timeout = {SILENCE_SECONDS}"
                );
                (Self::MySql(AnyConnection::connect(server.0.as_str()).await?), settings)
            }
            #[cfg(feature = "postgres")]
            SqlUrl::Postgres(server) => return Self::open_postgres(&server.0).await,
            #[cfg(not(feature = "postgres"))]
            SqlUrl::Postgres(_) => return Err(sqlx::Error::Configuration("no `postgres` feature".into())),
        };
        connection.execute(settings, AnyArguments::default()).await?;
        Ok(connection)
    }

    /// Asks for its settings at start-up. A pooler refuses or ignores those, which shows that there is one.
    #[cfg(feature = "postgres")]
    async fn open_postgres(url: &reqwest::Url) -> sqlx::Result<Self> {
        use sqlx::{ConnectOptions, Row};

        let plain = sqlx::postgres::PgConnectOptions::from_url(url)?.extra_float_digits(None);
        let is_declared =
            url.query_pairs().any(|(name, value)| name == "statement-cache-capacity" && value == "0");
        if !is_declared {
            match plain.clone().options(postgres_settings()).options([("mqrun.direct", "on")]).connect().await
            {
                Ok(mut connection) => {
                    let marker = sqlx::raw_sql("SELECT current_setting('mqrun.direct', true) = 'on'");
                    let is_direct = marker.fetch_one(&mut connection).await?.try_get::<Option<bool>, _>(0)?;
                    let route = if is_direct == Some(true) { Route::Direct } else { Route::Pooled };
                    return Ok(Self::Postgres(connection.into(), route));
                }
                // PgBouncer has this one code for all its errors. Others say that a feature is not supported.
                Err(sqlx::Error::Database(error))
                    if matches!(error.code().as_deref(), Some("08P01" | "0A000")) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Self::Postgres(plain.connect().await?.into(), Route::Pooled))
    }

    pub fn route(&self) -> Route {
        match self {
            Self::Sqlite(_) | Self::MySql(_) => Route::Direct,
            #[cfg(feature = "postgres")]
            Self::Postgres(_, route) => *route,
        }
    }

    pub fn begin(&self) -> String {
        match self {
            Self::Sqlite(_) => "BEGIN IMMEDIATE".into(),
            // MySQL has no timeout for an idle transaction alone.
            Self::MySql(_) => format!("SET SESSION wait_timeout = {SILENCE_SECONDS}; BEGIN"),
            #[cfg(feature = "postgres")]
            Self::Postgres(_, route) => {
                let settings = postgres_settings().into_iter().filter(|_| *route == Route::Pooled);
                let settings: String =
                    settings.map(|(name, value)| format!("; SET LOCAL {name} = '{value}'")).collect();
                format!("BEGIN ISOLATION LEVEL READ COMMITTED{settings}")
            }
        }
    }

    /// `verb` is COMMIT or ROLLBACK.
    pub fn end(&self, verb: &str) -> String {
        match self {
            Self::MySql(_) => format!("{verb}; SET SESSION wait_timeout = DEFAULT"),
            _ => verb.into(),
        }
    }

    pub async fn fetch(&mut self, text: String, values: AnyArguments) -> sqlx::Result<Vec<AnyRow>> {
        match self {
            Self::Sqlite(any) | Self::MySql(any) => {
                sqlx::query_with(AssertSqlSafe(text), values).fetch_all(any).await
            }
            #[cfg(feature = "postgres")]
            Self::Postgres(connection, route) => {
                let rows = postgres_query(text, values, *route)?.fetch_all(&mut **connection).await?;
                rows.iter().map(AnyRow::try_from).collect()
            }
        }
    }

    /// Returns how many rows it touched. Text without values may be several statements, and is not prepared.
    pub async fn execute(&mut self, text: String, values: AnyArguments) -> sqlx::Result<u64> {
        let is_plain = sqlx::Arguments::len(&values) == 0;
        Ok(match self {
            Self::Sqlite(any) | Self::MySql(any) if is_plain => {
                sqlx::raw_sql(AssertSqlSafe(text)).execute(any).await?.rows_affected()
            }
            Self::Sqlite(any) | Self::MySql(any) => {
                sqlx::query_with(AssertSqlSafe(text), values).execute(any).await?.rows_affected()
            }
            #[cfg(feature = "postgres")]
            Self::Postgres(connection, _) if is_plain => {
                sqlx::raw_sql(AssertSqlSafe(text)).execute(&mut **connection).await?.rows_affected()
            }
            #[cfg(feature = "postgres")]
            Self::Postgres(connection, route) => {
                postgres_query(text, values, *route)?.execute(&mut **connection).await?.rows_affected()
            }
        })
    }

    pub async fn ping(&mut self) -> sqlx::Result<()> {
        match self {
            Self::Sqlite(any) | Self::MySql(any) => any.ping().await,
            #[cfg(feature = "postgres")]
            Self::Postgres(connection, _) => connection.ping().await,
        }
    }

    pub async fn close(self) -> sqlx::Result<()> {
        match self {
            Self::Sqlite(any) | Self::MySql(any) => any.close().await,
            #[cfg(feature = "postgres")]
            Self::Postgres(connection, _) => connection.close().await,
        }
    }
}

#[cfg(feature = "postgres")]
fn postgres_query(
    text: String,
    values: AnyArguments,
    route: Route,
) -> sqlx::Result<sqlx::query::Query<'static, sqlx::Postgres, sqlx::postgres::PgArguments>> {
    let values = values.convert_into().map_err(sqlx::Error::Encode)?;
    Ok(sqlx::query_with(AssertSqlSafe(text), values).persistent(route == Route::Direct))
}

/// Whether the database refuses a statement for the values in it, and so always will.
pub(super) fn is_about_values(url: &SqlUrl, error: &dyn sqlx::error::DatabaseError) -> bool {
    let code = error.code().unwrap_or_default();
    error.is_check_violation()
        || match url {
            // SQLITE_TOOBIG.
            SqlUrl::Sqlite(_) => code == "18",
            // A data exception, other than a sequence that has run out, or a value too large for an index.
            _ => (code.starts_with("22") && code != "2200H") || code == "54000",
        }
}
