//! Those who move a queue's offset from outside: an operator, and a stock client that knows no notes.

use futures_util::FutureExt;

use super::broker::TOPICS;
use super::world::World;
use crate::broker::rocketmq::member::beat::lock_id;
use crate::broker::rocketmq::member::call::{Noted, QueueId};

impl World {
    fn any_queue(&mut self, broker: usize) -> QueueId {
        let broker = &self.brokers[broker];
        broker.id(TOPICS[0], self.random.i32(0..broker.share(TOPICS[0]).readable))
    }

    /// It takes its turn while no member has the queue.
    pub fn stock_client(&mut self, broker: usize) {
        let id = self.any_queue(broker);
        let is_free = self.brokers[broker].holder(&id).is_none();
        let queue = self.brokers[broker].queue(&id);
        let Some(offset) = queue.offset.filter(|_| is_free) else { return };
        for copy in queue.log.iter().skip(offset as usize).take(self.random.usize(..5)) {
            self.audit.open.remove(&copy.id);
            self.audit.settled.insert(copy.position);
            self.audit.concluded.insert(copy.position);
            queue.offset = queue.offset.map(|offset| offset + 1);
        }
    }

    pub fn rewind(&mut self, broker: usize) {
        let (id, now) = (self.any_queue(broker), self.epoch_millis());
        let holder = self.brokers[broker].holder(&id).map(String::from);
        let queue = self.brokers[broker].queue(&id);
        let Some(stored) = queue.offset else { return };
        let noted = match queue.notes(now, 0).read().now_or_never().unwrap().unwrap() {
            Noted::Found(note) => Some(note.offset).filter(|offset| *offset <= stored),
            _ => None,
        };
        // The note's own offset is the one that could make it seem true.
        let target = noted
            .filter(|_| self.random.bool())
            .unwrap_or_else(|| self.random.i64((stored - 8).max(0)..=stored));
        let copies = queue.log[target as usize..].to_vec();
        let is_done = match holder {
            Some(holder) => self.tell_holder(&holder, &id, target),
            None => {
                // `mqadmin` leaves the note, and is not seen if the offset is then the note's or a stock client's.
                let is_unseen = self.scenario.is_mixed
                    || (noted == Some(target) && (stored == target || queue.was_reset));
                if is_unseen {
                    queue.notes(now, usize::MAX).write(None).now_or_never().unwrap().unwrap();
                }
                queue.offset = Some(target);
                queue.was_reset = true;
                true
            }
        };
        if is_done {
            self.audit.rewind(&copies);
        }
    }

    /// Commits are not fenced, so this picks a moment at which none is on its way.
    fn tell_holder(&mut self, holder: &str, id: &QueueId, target: i64) -> bool {
        let now = self.now;
        let is_holder = |node: &super::node::Node| {
            node.session.as_ref().is_some_and(|session| lock_id(&session.id) == holder)
        };
        let Some(index) = self.nodes.iter().position(is_holder) else { return false };
        let node = &mut self.nodes[index];
        let Some(session) =
            node.session.as_mut().filter(|session| session.writes == 0 && node.jobs.is_empty())
        else {
            return false;
        };
        // A member that reads no notes cannot erase one.
        if self.scenario.is_mixed
            || !session
                .member
                .status(now)
                .any(|(queue, safe, status)| queue == id && target <= safe && status.state == "consuming")
        {
            return false;
        }
        session.member.reset(id, target);
        self.plan(std::time::Duration::ZERO, super::world::Step::Poll(index));
        true
    }
}
