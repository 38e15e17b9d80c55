//! Claims on keys, and records of which are done. Knows no broker and no handler.

mod claims;
pub(crate) mod key;
mod postgres;
#[cfg(feature = "redis")]
pub(crate) mod redis;
mod sql;

use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::error::Result;
pub(crate) use claims::{Claim, Claimed, Claims};
use key::Digest;

/// The most keys of each kind in a round.
const ROUND_KEYS: usize = 512;

pub(crate) trait Store: Send + Sync {
    /// Does it in the order of its fields, and answers for each wanted key. One that fails may have done
    /// some of it. Doing a round twice is harmless.
    fn round<'a>(&'a self, round: &'a Round<'a>) -> BoxFuture<'a, Result<Vec<Verdict>>>;

    /// Removes some of what has expired, and says whether more may be left.
    fn sweep(&self) -> BoxFuture<'_, Result<bool>> {
        Box::pin(std::future::ready(Ok(false)))
    }

    /// Why it may forget records before their time, if it says so.
    fn warning(&self) -> BoxFuture<'_, Result<Option<String>>> {
        Box::pin(std::future::ready(Ok(None)))
    }

    /// The statement by which a handler records a digest as done, for some milliseconds.
    fn insert(&self) -> Option<&'static str> {
        None
    }
}

/// What many handlers need of a store, grouped into one write.
#[derive(Default)]
pub(crate) struct Round<'a> {
    /// Only its holder can renew or release a claim.
    holder: &'a str,
    /// Holders that this one has replaced, whose claims count for nothing.
    previous: &'a [String],
    /// How long a claim lasts without a renewal.
    lease: Duration,
    keep: Duration,
    /// Recorded as done for `keep`, and released.
    finished: Vec<Digest>,
    released: Vec<Digest>,
    renewed: Vec<Digest>,
    wanted: Vec<Digest>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    Granted,
    Done,
    /// Another has a live claim.
    Busy,
}

/// Succeeds if the store takes a write.
pub(crate) async fn probe(store: &dyn Store) -> Result<()> {
    let finished = vec![key::digest(&[b"probe"])];
    store.round(&Round { finished, keep: Duration::from_millis(1), ..Round::default() }).await.map(drop)
}
