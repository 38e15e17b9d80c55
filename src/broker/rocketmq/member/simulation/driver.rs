//! Does for a node's `Member` and `Machine` what the consumer and the source do.

use std::collections::BTreeMap;
use std::time::Duration;

use super::super::Member;
use super::super::call::QueueId;
use super::broker::TOPICS;
use super::node::{GRACE, Input, Shift, Stage, unit};
use super::world::{Bug, Step, World};
use crate::broker::Settlement;
use crate::config::SETTLE_WAIT;
use crate::lifecycle::Event;

impl World {
    pub fn signal(&mut self, node: usize, event: Event) {
        self.nodes[node].machine.apply(event);
        self.advance(node, false);
    }

    pub fn receive(&mut self, node: usize, input: Input) {
        let now = self.now;
        let Some(shift) = &mut self.nodes[node].shift else { return };
        let mut needs_poll = true;
        match input {
            Input::Wake => needs_poll = shift.wake.take_if(|at| *at <= now).is_some(),
            Input::Notice => shift.member.notice(now),
            Input::Answer(call, answer) => shift.member.answer(*call, answer, now),
            // It was cut off.
            Input::Handled(..) if matches!(shift.stage, Stage::Closing(_)) => return,
            Input::Handled(ticket, id, position) => {
                let settlement = match self.random.u8(..40) {
                    0 => Settlement::Dead { error: String::new() },
                    1..=3 => Settlement::Retry { delay: Duration::from_millis(300), error: String::new() },
                    _ => Settlement::Ack,
                };
                if settlement == Settlement::Ack {
                    self.audit.open.remove(&id);
                    self.audit.settled.extend(position);
                } else if matches!(settlement, Settlement::Retry { .. }) {
                    self.audit.fail(id);
                }
                shift.running -= 1;
                needs_poll = shift.member.settle(ticket, &settlement, now);
            }
        }
        self.advance(node, needs_poll);
    }

    /// Polls only when the source would, so that a missed wake-up shows as a stall.
    fn advance(&mut self, node: usize, mut needs_poll: bool) {
        loop {
            needs_poll |= self.change_stage(node);
            if std::mem::take(&mut needs_poll) {
                self.poll(node);
            }
            needs_poll |= self.dispatch(node);
            if !needs_poll && !self.end_shift(node) {
                return;
            }
        }
    }

    fn change_stage(&mut self, index: usize) -> bool {
        let (now, node) = (self.now, &mut self.nodes[index]);
        let Some(shift) = &mut node.shift else {
            node.machine.apply(Event::TearDown);
            node.machine.apply(Event::Enter(unit()));
            if node.machine.is_active(&unit()) {
                let id = format!("{:08x}", self.random.u32(..));
                let (config, topics) = (self.config.clone(), TOPICS.map(Into::into));
                let member = Member::new(id.clone(), config, topics, !node.ids.is_empty(), now);
                node.ids.push(id.clone());
                let (connected, stage) = (BTreeMap::new(), Stage::Dispatching);
                node.shift = Some(Shift { id, member, connected, running: 0, wake: None, stage });
            }
            return node.shift.is_some();
        };
        let before = shift.stage;
        if shift.stage == Stage::Dispatching && !node.machine.may_run(&unit()) {
            shift.member.leave();
            shift.stage = Stage::Draining(now + GRACE);
        }
        if let Stage::Draining(end) = shift.stage
            && (shift.running == 0 || end <= now || self.bug == Some(Bug::LeaveWithoutDraining))
        {
            shift.member.cut_off();
            shift.stage = Stage::Closing(now + SETTLE_WAIT);
        }
        node.machine.apply(Event::TearDown);
        let (stage, id, is_early) = (shift.stage, shift.id.clone(), !node.is_alive());
        self.audit.require(!is_early, || "the teardown began before the member had left".into());
        if let Stage::Draining(end) | Stage::Closing(end) = stage
            && stage != before
        {
            self.plan(end - now, Step::Input(index, id, Input::Wake));
        }
        stage != before
    }

    fn poll(&mut self, node: usize) {
        let Some(shift) = &mut self.nodes[node].shift else { return };
        let ((calls, wake), id) = (shift.member.poll(self.now), shift.id.clone());
        if shift.wake.is_none_or(|planned| wake < planned) {
            shift.wake = Some(wake);
            self.plan(wake - self.now, Step::Input(node, id.clone(), Input::Wake));
        }
        calls.into_iter().for_each(|call| self.send(node, &id, call));
    }

    fn dispatch(&mut self, node: usize) -> bool {
        let mut needs_poll = false;
        while let Some(shift) = &mut self.nodes[node].shift
            && shift.running < self.config.concurrency
            && let Some((ticket, message, is_hungry)) = shift.member.take(self.now)
        {
            (shift.running, needs_poll) = (shift.running + 1, needs_poll | is_hungry);
            let (member, queue): (_, QueueId) =
                (shift.id.clone(), shift.member.queues[ticket.queue].id.clone());
            let (id, offset): (u64, _) = (message.id().parse().unwrap(), ticket.offset as usize);
            let log = &self.brokers[queue.broker.parse::<usize>().unwrap()].queues[&queue].log;
            let position = log.get(offset).filter(|copy| copy.id == id).map(|copy| copy.position);
            self.audit.begin(id, message.attempt(), &log[..position.map_or(0, |_| offset)]);
            let may_run = self.nodes[node].machine.may_run(&unit());
            self.audit.require(may_run, || format!("message {id} began while MQ_RUN was 0"));
            let work = self.work_time();
            self.plan(work, Step::Input(node, member, Input::Handled(ticket, id, position)));
        }
        needs_poll
    }

    fn end_shift(&mut self, index: usize) -> bool {
        let (now, node) = (self.now, &mut self.nodes[index]);
        let is_over = |shift: &mut Shift| matches!(shift.stage, Stage::Closing(end) if end <= now || shift.member.has_left());
        let Some(shift) = node.shift.take_if(is_over) else { return false };
        let is_clean = shift.member.has_left() && shift.member.unsettled().is_none();
        if is_clean {
            node.ids.clear();
        }
        node.machine.apply(Event::Leave(unit()));
        self.audit.require(is_clean || !self.audit.is_calm, || "a member did not leave cleanly".into());
        (0..self.brokers.len()).for_each(|broker| self.disconnect(broker, &shift.id));
        true
    }
}
