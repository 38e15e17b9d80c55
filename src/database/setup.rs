//! Opens a connection, and on the first one checks the tables or creates them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::connection::{BUSY_WAIT, Connection};
use super::schema::VERSION;
use super::{Dialect, Session, sql};
use crate::config::SqlUrl;
use crate::error::{Error, Result};

/// Up to this size, every page of an SQLite file is checked before it is written to.
const CHECKED_BYTES: u64 = 32 << 20;

impl Session<'_> {
    pub(super) async fn connect(&mut self) -> Result<()> {
        self.dial().await?;
        if self.database.has_tables.load(Relaxed) {
            return Ok(());
        }
        self.check_pages().await?;
        let version = match self.version().await? {
            Some(version) => version,
            None => self.create().await.map_err(|error| {
                error.within(
                    "cannot create mqrun's tables, for which `mqrun schema sql` prints the statements",
                )
            })?,
        };
        if version != VERSION {
            let why = format!("its format is {version}, and this mqrun reads {VERSION}; use a newer mqrun");
            return Err(Error::permanent(why).within(&self.database.url));
        }
        self.use_wal().await?;
        self.database.has_tables.store(true, Relaxed);
        Ok(())
    }

    async fn dial(&mut self) -> Result<()> {
        self.connection = Some(self.database.bounded(Connection::open(&self.database.url)).await?);
        if self.dialect() == Dialect::MySql
            && let Some(row) = self.rows(sql("SELECT CAST(@@max_allowed_packet AS SIGNED)")).await?.first()
        {
            self.database.largest_statement.store(row.number(0)? as usize, Relaxed);
        }
        Ok(())
    }

    async fn check_pages(&mut self) -> Result<()> {
        let SqlUrl::Sqlite(path) = &self.database.url else { return Ok(()) };
        if path.metadata().is_ok_and(|file| file.len() <= CHECKED_BYTES)
            && let Some(row) = self.rows(sql("PRAGMA quick_check(1)")).await?.first()
            && let Some(finding) = row.text(0)?.filter(|finding| finding != "ok")
        {
            let finding = finding.lines().last().unwrap_or_default();
            return Err(Error::permanent(format!("it is damaged: {finding}")).within(path.display()));
        }
        Ok(())
    }

    async fn version(&mut self) -> Result<Option<i64>> {
        let exists = self.dialect().pick([
            "SELECT 1 FROM sqlite_master WHERE name = 'mqrun_schema'",
            "SELECT 1 FROM information_schema.tables WHERE table_schema = database() AND table_name = 'mqrun_schema'",
            "SELECT 1 WHERE to_regclass('mqrun_schema') IS NOT NULL",
        ]);
        if self.rows(sql(exists)).await?.is_empty() {
            return Ok(None);
        }
        let versions = self.rows(sql("SELECT version FROM mqrun_schema ORDER BY version DESC")).await?;
        versions.first().map(|row| row.number(0)).transpose()
    }

    async fn create(&mut self) -> Result<i64> {
        self.begin().await?;
        if self.dialect() == Dialect::Postgres {
            // There, two of `CREATE TABLE IF NOT EXISTS` can collide. The number is "mqrun".
            self.run(sql("SELECT pg_advisory_xact_lock(470054761838)")).await?;
        }
        for statement in self.dialect().schema() {
            self.run(sql(statement)).await?;
        }
        self.commit().await.map(|()| VERSION)
    }

    /// SQLite does not wait for its lock when it changes the journal, so two first uses can collide.
    async fn use_wal(&mut self) -> Result<()> {
        let began = Instant::now();
        while self.dialect() == Dialect::Sqlite
            && let Err(error) = self.run(sql("PRAGMA journal_mode = WAL")).await
        {
            if began.elapsed() > BUSY_WAIT {
                return Err(error);
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
            self.dial().await?;
        }
        Ok(())
    }
}
