//! The real `Member` and life cycle, several of each, against model brokers in virtual time.
//!
//! `SEEDS=0..10000 cargo test --release --lib simulation` runs a range. `SEEDS=7..8 TRACE=1` replays
//! one, and prints its steps.

mod audit;
mod broker;
mod driver;
mod network;
mod node;
mod script;
mod world;

use world::{Bug, World};

#[test]
fn every_seed_keeps_the_promises() {
    let chosen = std::env::var("SEEDS").ok().map(|range| {
        let (from, to) = range.split_once("..").expect("SEEDS=FROM..TO");
        from.parse().unwrap()..to.parse().unwrap()
    });

    let run = |seed| World::new(seed, None).run().map_err(|broken| format!("seed {seed}: {broken}"));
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
    for (bug, symptom) in [
        (Bug::UnlockBeforeCommit, "runs twice"),
        (Bug::CommitOneTooFar, "passes an unsettled message"),
        (Bug::IgnoreLocks, "runs twice"),
        (Bug::LeaveWithoutDraining, "runs twice"),
        (Bug::DropSendBacks, "passes an unsettled message"),
    ] {
        let is_caught = |seed| World::new(seed, Some(bug)).run().is_err_and(|why| why.contains(symptom));
        assert!((0..60).any(is_caught), "{bug:?} went unnoticed");
    }
}
