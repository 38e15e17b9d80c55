//! The consumers that are one member of a group. They join and leave together, whenever the life cycle allows it.

use tokio_util::sync::CancellationToken;

use super::{Consumer, session};
use crate::lifecycle::{Event, Machine};
use crate::tasks::Tasks;

pub(crate) struct Membership {
    dissolved: CancellationToken,
    ended: CancellationToken,
}

impl Membership {
    /// Its task ends once it has drained for a stop, or been dissolved. A member that must wait for its listener
    /// leaves in a task of `late_leaves`.
    pub fn new(consumers: Vec<Consumer>, late_leaves: Tasks) -> (Self, impl Future<Output = ()>) {
        let (dissolved, ended) = (CancellationToken::new(), CancellationToken::new());
        let membership = Self { dissolved: dissolved.clone(), ended: ended.clone() };
        let task = async move {
            run(&consumers, &dissolved, &late_leaves).await;
            ended.cancel();
        };
        (membership, task)
    }

    /// For a reload that groups the consumers otherwise. The future ends when it has left.
    pub fn dissolve(self) -> impl Future<Output = ()> {
        self.dissolved.cancel();
        self.ended.cancelled_owned()
    }
}

async fn run(consumers: &[Consumer], dissolved: &CancellationToken, late_leaves: &Tasks) {
    let lifecycle = &consumers[0].shared.lifecycle;
    let units = || consumers.iter().map(|consumer| &consumer.shared.unit);
    // One may still be draining in the membership that this one replaces.
    let may_enter = |machine: &Machine| {
        lifecycle.flag.is_on() && units().all(|unit| machine.may_run(unit) && !machine.is_active(unit))
    };
    loop {
        dissolved
            .run_until_cancelled(lifecycle.until(|machine| machine.is_stopping() || may_enter(machine)))
            .await;
        if dissolved.is_cancelled() || lifecycle.read(Machine::is_stopping) {
            return;
        }
        units().for_each(|unit| lifecycle.apply(Event::Enter(unit.clone())));
        if lifecycle.read(|machine| units().all(|unit| machine.is_active(unit))) {
            session::run(consumers, dissolved, late_leaves).await;
        }
        for consumer in consumers {
            consumer.shared.must_rejoin.send_replace(false);
            lifecycle.apply(Event::Leave(consumer.shared.unit.clone()));
        }
    }
}
