//! A work queue in one table, with leases. On SQLite in the state folder, it is the `local` broker.

mod admin;
mod clock;
mod group;
mod insert;
mod readers;
mod source;
mod store;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Notify;

use super::admin::Admin;
use super::{Broker, Patience, Sent, Sink, Source, Subscription};
use crate::config::{self, Kind};
use crate::database::Database;
use crate::error::Result;
use crate::message::Outgoing;
pub(crate) use insert::store_rows;

pub(crate) struct Sql {
    database: Arc<Database>,
    /// Spares consumers the wait for their next look.
    sent: Notify,
    /// The newest row at the last look, held by whoever keeps watch.
    newest: tokio::sync::Mutex<i64>,
}

impl Sql {
    pub fn new(database: Arc<Database>) -> Self {
        Self { database, sent: Notify::new(), newest: Default::default() }
    }

    /// Never ends. One of those who await it looks for new rows on behalf of them all.
    async fn keep_watch(&self) {
        let mut known = self.newest.lock().await;
        loop {
            // After an error, the consumers' own looks will report it.
            let newest = store::newest(&self.database).await.ok();
            if newest != Some(*known) {
                *known = newest.unwrap_or(-1);
                self.sent.notify_waiters();
            }
            tokio::time::sleep(source::LOOK_EVERY).await;
        }
    }
}

impl Broker for Sql {
    fn subscribe(self: Arc<Self>, subscription: Subscription) -> Arc<dyn Source> {
        source::SqlSource::start(self, subscription)
    }

    fn admin(self: Arc<Self>, config: config::Consumer) -> Box<dyn Admin> {
        Box::new(admin::SqlAdmin::new(self.database.clone(), config))
    }

    fn reach(&self) -> BoxFuture<'_, Result<()>> {
        store::newest(&self.database).map(|newest| newest.map(drop)).boxed()
    }

    /// Its database may serve others, and is closed by whoever opened it.
    fn close(&self) -> BoxFuture<'_, ()> {
        std::future::ready(()).boxed()
    }
}

impl Sink for Sql {
    fn check(&self, message: &Outgoing) -> Result<()> {
        super::check(Kind::Sql, message)
    }

    fn send<'a>(&'a self, messages: &'a [Outgoing], _: Patience) -> BoxFuture<'a, Vec<Sent>> {
        async {
            let results =
                store_rows(&self.database, messages, store::insert, "the queue did not store it").await;
            self.sent.notify_waiters();
            results
        }
        .boxed()
    }

    fn probe<'a>(&'a self, like: &'a Outgoing) -> BoxFuture<'a, Result<()>> {
        self.database.rehearse(store::insert(std::slice::from_ref(like))).boxed()
    }
}
