//! Which worker gets a job, and whether the job had it to itself. A handler without workers counts as one.

use crate::config::{self, Handler};

pub(super) struct Workers {
    all: Vec<Worker>,
    /// The most jobs for each.
    capacity: usize,
    turn: usize,
    /// Counts reloads, after which the old workers' jobs are of no concern to the new ones.
    generation: u64,
}

#[derive(Clone)]
struct Worker {
    is_up: bool,
    running: usize,
    starts: u64,
    /// A suspect has it.
    is_reserved: bool,
}

pub(super) struct Seat {
    pub worker: usize,
    generation: u64,
    /// The worker's count of starts, if this job found it idle.
    alone_at: Option<u64>,
    is_private: bool,
}

impl Workers {
    pub fn new(config: &config::Consumer, generation: u64) -> Self {
        let count = match &config.handler {
            Handler::Worker(worker) => worker.processes,
            _ => 1,
        };
        let idle = Worker { is_up: true, running: 0, starts: 0, is_reserved: false };
        Self { all: vec![idle; count], capacity: config.concurrency.div_ceil(count), turn: 0, generation }
    }

    pub fn successor(&self, config: &config::Consumer) -> Self {
        Self::new(config, self.generation + 1)
    }

    pub fn set_up(&mut self, worker: usize, is_up: bool) {
        self.all.get_mut(worker).into_iter().for_each(|worker| worker.is_up = is_up);
    }

    pub fn set_capacity(&mut self, jobs: usize) {
        self.capacity = jobs;
    }

    /// Those that can take a job, in turn.
    fn available(&self) -> impl Iterator<Item = (usize, &Worker)> {
        let in_turn = (self.turn..self.all.len()).chain(0..self.turn).map(|index| (index, &self.all[index]));
        in_turn.filter(|(_, worker)| worker.is_up && !worker.is_reserved && worker.running < self.capacity)
    }

    pub fn has_room(&self) -> bool {
        self.available().next().is_some()
    }

    pub fn has_idle(&self) -> bool {
        self.available().any(|(_, worker)| worker.running == 0)
    }

    /// Takes the worker that has least to do. There must be room.
    pub fn enter(&mut self, reserves: bool) -> Seat {
        let idle = self.available().find(|(_, worker)| worker.running == 0);
        let least = idle.or_else(|| self.available().min_by_key(|(_, worker)| worker.running));
        let index = least.map_or(0, |(index, _)| index);
        self.turn = index + 1;
        let worker = &mut self.all[index];
        worker.running += 1;
        worker.starts += 1;
        worker.is_reserved = reserves;
        let alone_at = (worker.running == 1).then_some(worker.starts);
        Seat {
            worker: index,
            generation: self.generation,
            alone_at,
            is_private: reserves || self.capacity == 1,
        }
    }

    /// Says whether no other job was on its worker at any time.
    pub fn leave(&mut self, seat: &Seat) -> bool {
        if seat.generation != self.generation {
            return seat.is_private;
        }
        let worker = &mut self.all[seat.worker];
        worker.running -= 1;
        worker.is_reserved = false;
        seat.alone_at == Some(worker.starts)
    }
}
