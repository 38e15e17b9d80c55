//! Notices a client that has messages and answers nothing, while its connection stays open.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Remoting;
use super::heartbeats::{Purpose, Question};

/// After a longer gap between two looks, it is mqrun that has stood still.
const LONGEST_GAP: Duration = Duration::from_secs(3);

impl Remoting {
    pub(super) fn look_for_frozen(&mut self, now: Instant) {
        if self.looked_at.replace(now).is_some_and(|last| last + LONGEST_GAP < now) {
            self.heard_at.values_mut().for_each(|at| *at = now);
        }
        let mut pings = Vec::new();
        for (group, queues) in &mut self.queues {
            let mut frozen = BTreeSet::new();
            for (queue, connection, delivery) in queues.busy() {
                let heard_at = self.heard_at.get(&connection).map_or(now, |at| delivery.began.max(*at));
                if heard_at + delivery.patience <= now {
                    frozen.insert(connection);
                } else if heard_at + delivery.patience / 4 <= now {
                    // A client that is suspended, or has a `pullInterval`, is silent too.
                    let ends_at = now + delivery.patience;
                    let question =
                        Question { connection, group: group.clone(), purpose: Purpose::Ping, ends_at };
                    pings.extend(queue.client.clone().map(|id| (question, id)));
                }
            }
            frozen.into_iter().for_each(|connection| queues.freeze(connection, now, &mut self.effects));
        }
        for (ping, id) in pings {
            if self.questions.values().all(|open| open.connection != ping.connection) {
                self.ask(ping, &id);
            }
        }
    }
}
