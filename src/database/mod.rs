//! Connections to SQLite, MySQL and PostgreSQL, for the queue, the outbox and dedup. Knows their
//! tables, and nothing of what they mean.

pub(crate) mod row;
mod schema;
mod setup;
mod statement;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use sqlx::{AnyConnection, AssertSqlSafe, Connection};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::config::{KILL_WAIT, SqlUrl};
use crate::error::{Error, Result, causes};
use crate::sync::lock;
use crate::text::printable;
pub(crate) use row::Row;
pub(crate) use schema::Dialect;
pub(crate) use statement::{Statement, sql};

/// For one statement, and for connecting.
const TIMEOUT: Duration = Duration::from_secs(8);
/// A connection that has rested for longer may have been closed by its server.
const PING_AFTER: Duration = Duration::from_secs(1);
const SERVER_CONNECTIONS: usize = 8;

/// It pools connections itself, since sqlx's pool reports a server that is down only as a timeout.
pub(crate) struct Database {
    pub dialect: Dialect,
    url: SqlUrl,
    idle: Mutex<Vec<(AnyConnection, Instant)>>,
    permits: Semaphore,
    has_tables: AtomicBool,
}

/// One connection. It is closed, which rolls back, if it is dropped midway or after an error.
pub(crate) struct Session<'a> {
    database: &'a Database,
    connection: Option<AnyConnection>,
    in_transaction: bool,
    _permit: SemaphorePermit<'a>,
}

impl Database {
    /// Fails for what waiting cannot mend. A server that is down is tried again at each use.
    pub async fn open(url: &SqlUrl) -> Result<Arc<Self>> {
        let (dialect, connections) = (Dialect::of(url), SERVER_CONNECTIONS);
        let (feature, is_built) = dialect.pick([
            ("sqlite", cfg!(feature = "sqlite")),
            ("mysql", cfg!(feature = "mysql")),
            ("postgres", cfg!(feature = "postgres")),
        ]);
        if !is_built {
            return Err(Error::lacks(feature));
        }
        sqlx::any::install_default_drivers();
        let permits = Semaphore::new(dialect.pick([1, connections, connections]));
        let database =
            Self { dialect, url: url.clone(), idle: Mutex::default(), permits, has_tables: false.into() };
        match database.session().await.map(drop) {
            Err(error) if dialect == Dialect::Sqlite || error.is_permanent() => return Err(error),
            _ => {}
        }
        Ok(Arc::new(database))
    }

    pub async fn session(&self) -> Result<Session<'_>> {
        let permit =
            self.permits.acquire().await.map_err(|_| Error::failed(format!("{}: it is closed", self.url)))?;
        let mut session =
            Session { database: self, connection: None, in_transaction: false, _permit: permit };
        let idle = lock(&self.idle).pop();
        if let Some((mut connection, since)) = idle
            && (since.elapsed() < PING_AFTER || self.bounded(connection.ping()).await.is_ok())
        {
            session.connection = Some(connection);
            return Ok(session);
        }
        // The others have rested for longer still.
        lock(&self.idle).clear();
        session.connect().await.inspect_err(|_| session.connection = None)?;
        Ok(session)
    }

    pub async fn begin(&self) -> Result<Session<'_>> {
        let mut session = self.session().await?;
        session.begin().await?;
        Ok(session)
    }

    pub async fn rows(&self, statement: Statement) -> Result<Vec<Row>> {
        self.session().await?.rows(statement).await
    }

    pub async fn run(&self, statement: Statement) -> Result<u64> {
        self.session().await?.run(statement).await
    }

    /// Only tidies: all that was committed is already stored.
    pub async fn close(&self) {
        self.permits.close();
        let idle = std::mem::take(&mut *lock(&self.idle));
        drop(
            timeout(KILL_WAIT / 2, join_all(idle.into_iter().map(|(connection, _)| connection.close())))
                .await,
        );
    }

    async fn bounded<T>(&self, work: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        let fault = |error| {
            let why = if let sqlx::Error::Database(error) = &error {
                error.message().into()
            } else {
                causes(&error)
            };
            Error::failed(format!("{:.300}", printable(&why)))
        };
        let done = crate::pace::within(TIMEOUT, async { work.await.map_err(fault) }).await;
        done.map_err(|error| error.within(&self.url))
    }
}

impl Dialect {
    pub fn of(url: &SqlUrl) -> Self {
        match url {
            SqlUrl::Sqlite(_) => Self::Sqlite,
            SqlUrl::MySql(_) => Self::MySql,
            SqlUrl::Postgres(_) => Self::Postgres,
        }
    }
}

impl Session<'_> {
    pub fn dialect(&self) -> Dialect {
        self.database.dialect
    }

    fn take(&mut self) -> Result<AnyConnection> {
        self.connection
            .take()
            .ok_or_else(|| Error::failed(format!("{}: the connection is gone", self.database.url)))
    }

    pub async fn rows(&mut self, statement: Statement) -> Result<Vec<Row>> {
        let (mut connection, query) = (self.take()?, statement.finish(self.dialect()));
        let fetch = async {
            let (text, values) = query?;
            sqlx::query_with(AssertSqlSafe(text), values).fetch_all(&mut connection).await
        };
        let rows = self.database.bounded(fetch).await?;
        self.connection = Some(connection);
        Ok(rows.into_iter().map(Row).collect())
    }

    /// Returns how many rows it touched.
    pub async fn run(&mut self, statement: Statement) -> Result<u64> {
        let (mut connection, query) = (self.take()?, statement.finish(self.dialect()));
        let execute = async {
            let (text, values) = query?;
            match sqlx::Arguments::len(&values) {
                // MySQL cannot prepare every statement.
                0 => sqlx::raw_sql(AssertSqlSafe(text)).execute(&mut connection).await,
                _ => sqlx::query_with(AssertSqlSafe(text), values).execute(&mut connection).await,
            }
        };
        let done = self.database.bounded(execute).await?;
        self.connection = Some(connection);
        Ok(done.rows_affected())
    }

    async fn begin(&mut self) -> Result<()> {
        self.in_transaction = true;
        let begin = self.dialect().pick(["BEGIN IMMEDIATE", "BEGIN", "BEGIN ISOLATION LEVEL READ COMMITTED"]);
        self.run(sql(begin)).await.map(drop)
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.run(sql("COMMIT")).await?;
        self.in_transaction = false;
        Ok(())
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take().filter(|_| !self.in_transaction) {
            lock(&self.database.idle).push((connection, Instant::now()));
        }
    }
}
