//! What the slots of one shift share.

use std::sync::Arc;

use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Shared;
use super::gate::Gate;
use crate::broker::Source;
use crate::hold::{Cause, Hold, Scope};

pub(super) struct Floor {
    pub shared: Arc<Shared>,
    pub source: Arc<dyn Source>,
    pub gate: Option<Gate>,
    /// No new message starts.
    pub end: CancellationToken,
    /// The grace period is over.
    pub cut: CancellationToken,
    pub trial: Mutex<()>,
    pub slots: TaskTracker,
}

impl Floor {
    pub fn hold(&self, cause: Cause, reason: String) {
        self.shared.lifecycle.hold(Hold::new(Scope::One(self.shared.unit.clone()), cause, reason));
        self.end.cancel();
    }
}
