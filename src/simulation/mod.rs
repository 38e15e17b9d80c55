//! The real dispatcher, RocketMQ member and life cycle, several of each, with model brokers and handlers in virtual time.
//!
//! `SEEDS=0..10000 cargo test --release --lib simulation` runs a range. `SEEDS=7..8 TRACE=1` replays
//! one, and prints its steps.

mod audit;
mod broker;
mod driver;
mod handlers;
mod network;
mod node;
mod operator;
mod rolls;
mod roster;
mod scenario;
mod script;
mod world;

use scenario::{Scenario, Weather};
use world::{Bug, World};

#[test]
fn every_seed_keeps_the_promises() {
    run_seeds(World::new);
}

#[test]
fn no_roll_skips_what_a_member_must_get() {
    run_seeds(World::rolling);
}

#[test]
fn planted_bugs_in_rolls_are_caught() {
    for bug in [Bug::HideSubscriptions, Bug::ForgetSubscriptions] {
        let is_caught =
            |seed| World::rolling(seed, Some(bug)).run().is_err_and(|why| why.contains("is skipped"));
        let tries = (0..4000).position(is_caught).unwrap_or_else(|| panic!("{bug:?} went unnoticed"));
        println!("{bug:?} is caught in run {}", 1 + tries);
    }
}

fn run_seeds(world: fn(u64, Option<Bug>) -> World) {
    let chosen = std::env::var("SEEDS").ok().map(|range| {
        let (from, to) = range.split_once("..").expect("SEEDS=FROM..TO");
        from.parse().unwrap()..to.parse().unwrap()
    });

    let run = |seed| world(seed, None).run().map_err(|broken| format!("seed {seed}: {broken}"));
    let results: Vec<_> = chosen.unwrap_or(0..100).map(run).collect();
    let broken: Vec<&str> =
        results.iter().filter_map(|result| result.as_ref().err()).map(|why| &**why).collect();
    assert!(broken.is_empty(), "{} of {} failed:\n{}", broken.len(), results.len(), broken.join("\n"));
    println!("{} seeds passed", results.len());
}

#[test]
fn a_seed_replays_exactly() {
    let steps = |seed| World::new(seed, None).run().unwrap();
    assert_eq!([1, 2, 3].map(steps), [1, 2, 3].map(steps));
    assert_ne!(steps(1), steps(3));
}

#[test]
fn planted_bugs_are_caught() {
    const SKIPS: &str = "passes an unsettled message";
    for (bug, weather, symptom) in [
        (Bug::UnlockBeforeCommit, Weather::Calm, "runs twice"),
        (Bug::CommitOneTooFar, Weather::Calm, SKIPS),
        (Bug::IgnoreLocks, Weather::Calm, "runs twice"),
        (Bug::LeaveWithoutDraining, Weather::Calm, "runs twice"),
        (Bug::DropSendBacks, Weather::Calm, SKIPS),
        (Bug::BlameNeighbours, Weather::Calm, "was charged a retry"),
        (Bug::LoseNotes, Weather::Calm, "runs twice"),
        (Bug::NoteLacksAnUndone, Weather::Calm, SKIPS),
        (Bug::MissBeats, Weather::Calm, "runs twice"),
        (Bug::PauseOnlyWithBeats, Weather::Calm, "under the group's pause"),
        (Bug::NeverEvict, Weather::Deaths, "stalled"),
        (Bug::TrustAnyLock, Weather::Deaths, "has lost"),
        (Bug::BelieveAnyOffset, Weather::Rewinds, SKIPS),
        (Bug::NeverErase, Weather::Rewinds, SKIPS),
        (Bug::BelieveAnyLog, Weather::Storm, SKIPS),
    ] {
        let writes_notes =
            |scenario: &Scenario| scenario.keeps_records && scenario.has_poison && !scenario.is_mixed;
        let worlds = (0..4000).map(|seed| World::new(seed, Some(bug)));
        let mut likely =
            worlds.filter(|world| world.scenario.weather == weather && writes_notes(&world.scenario));
        let tries = likely.position(|world| world.run().is_err_and(|why| why.contains(symptom)));
        println!(
            "{bug:?} is caught in run {}",
            1 + tries.unwrap_or_else(|| panic!("{bug:?} went unnoticed"))
        );
    }
}
