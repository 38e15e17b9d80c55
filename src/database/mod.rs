//! Connections to SQLite, MySQL and PostgreSQL, for the queue, the outbox and dedup. Knows their
//! tables, and nothing of what they mean.

mod connection;
pub(crate) mod row;
mod schema;
mod setup;
mod statement;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::config::{KILL_WAIT, SqlUrl};
use crate::error::{Error, Result, causes};
use crate::sync::lock;
use crate::text::printable;
use connection::{Connection, Route};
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
    idle: Mutex<Vec<(Connection, Instant)>>,
    /// MySQL's `max_allowed_packet`. It closes the connection on a larger statement, often without a word.
    largest_statement: AtomicUsize,
    permits: Semaphore,
    has_tables: AtomicBool,
}

/// One connection. It is closed, which rolls back, if it is dropped midway or after an error.
pub(crate) struct Session<'a> {
    database: &'a Database,
    connection: Option<Connection>,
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
        let database = Self {
            dialect,
            url: url.clone(),
            idle: Mutex::default(),
            largest_statement: usize::MAX.into(),
            permits,
            has_tables: false.into(),
        };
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

    /// Succeeds if the database takes this change, which is then rolled back, or refuses only its values.
    pub async fn rehearse(&self, statement: Statement) -> Result<()> {
        let mut session = self.begin().await?;
        match session.run(statement).await {
            Ok(_) => session.end("ROLLBACK").await,
            Err(error) if error.is_permanent() => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub fn largest_statement(&self) -> usize {
        self.largest_statement.load(Relaxed)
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
        let brief = |why: &str| format!("{:.300}", printable(why));
        let fault = |error| match &error {
            sqlx::Error::Database(error) if connection::is_about_values(&self.url, &**error) => {
                Error::permanent(brief(error.message()))
            }
            sqlx::Error::Database(error) => Error::failed(brief(error.message())),
            _ => Error::failed(brief(&causes(&error))),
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

    fn gone(&self) -> Error {
        Error::failed(format!("{}: the connection is gone", self.database.url))
    }

    pub async fn rows(&mut self, statement: Statement) -> Result<Vec<Row>> {
        let is_own = self.begin_if_pooled().await?;
        let mut connection = self.connection.take().ok_or_else(|| self.gone())?;
        let query = statement.finish(self.dialect());
        let fetch = async {
            let (text, values) = query?;
            connection.fetch(text, values).await
        };
        let rows = self.database.bounded(fetch).await?;
        self.connection = Some(connection);
        if is_own {
            self.commit().await?;
        }
        Ok(rows.into_iter().map(Row).collect())
    }

    /// Returns how many rows it touched.
    pub async fn run(&mut self, statement: Statement) -> Result<u64> {
        let is_own = self.begin_if_pooled().await?;
        let count = self.execute(statement).await?;
        if is_own {
            self.commit().await?;
        }
        Ok(count)
    }

    async fn execute(&mut self, statement: Statement) -> Result<u64> {
        let mut connection = self.connection.take().ok_or_else(|| self.gone())?;
        let query = statement.finish(self.dialect());
        let execute = async {
            let (text, values) = query?;
            connection.execute(text, values).await
        };
        let count = self.database.bounded(execute).await?;
        self.connection = Some(connection);
        Ok(count)
    }

    /// A pooler could give the steps of one statement to different sessions. Says whether it began one.
    async fn begin_if_pooled(&mut self) -> Result<bool> {
        let must = !self.in_transaction
            && self.connection.as_ref().is_some_and(|open| open.route() == Route::Pooled);
        if must {
            self.begin().await?;
        }
        Ok(must)
    }

    async fn begin(&mut self) -> Result<()> {
        self.in_transaction = true;
        let begin = self.connection.as_ref().ok_or_else(|| self.gone())?.begin();
        self.execute(sql(begin)).await.map(drop)
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.end("COMMIT").await
    }

    async fn end(&mut self, verb: &str) -> Result<()> {
        let end = self.connection.as_ref().ok_or_else(|| self.gone())?.end(verb);
        self.execute(sql(end)).await?;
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
