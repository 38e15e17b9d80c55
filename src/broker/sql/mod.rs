//! A work queue in one table, with leases. On SQLite in the state folder, it is the `local` broker.

mod feed;
mod store;

use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::Notify;

use super::{Broker, Feed, Subscription};
use crate::config::KILL_WAIT;
use crate::error::{Context, Result};
use crate::message::Outgoing;

pub(super) struct Sql {
    store: store::Store,
    /// Spares this process's own consumers the wait for their next look.
    sent: Notify,
}

impl Sql {
    pub async fn open_local(state_dir: &Path) -> Result<Self> {
        crate::state_dir::create(state_dir)?;
        let path = state_dir.join("local.db");
        let store = store::Store::open(&path).await.map_err(|error| error.within(path.display()))?;
        Ok(Self { store, sent: Notify::new() })
    }
}

impl Broker for Sql {
    fn subscribe(self: Arc<Self>, subscription: Subscription) -> Arc<dyn Feed> {
        feed::SqlFeed::start(self, subscription)
    }

    fn send<'a>(&'a self, messages: &'a [Outgoing]) -> BoxFuture<'a, Result<()>> {
        async {
            self.store.insert(messages).await.context("the local queue did not store it")?;
            self.sent.notify_waiters();
            Ok(())
        }
        .boxed()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        // Closing only tidies the log: all that was committed is already on the disk.
        tokio::time::timeout(KILL_WAIT / 2, self.store.close()).map(drop).boxed()
    }
}
