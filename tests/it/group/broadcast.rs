//! Every instance gets every message.

use super::{member, switch};
use crate::support::*;

/// It writes down what it has seen in a file of its own.
fn instance(site: &Site, name: &str) -> Process {
    site.start_with(&[("MQRUN_STATE_DIR", name), ("SEEN", &format!("{name}.seen")), ("WORK_MS", "20")])
}

fn names(site: &Site, instance: &str) -> Vec<String> {
    let seen = site.json_lines(&format!("{instance}.seen"));
    let mut names: Vec<String> = seen.iter().map(|seen| seen["name"].as_str().unwrap().into()).collect();
    names.sort();
    names
}

#[test]
fn each_instance_gets_each_message_once_across_restarts() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let site = Site::on(&cluster, 4).worker("broadcast: true, start_from: first, concurrency: 8");
        let (mut steady, load) = (instance(&site, "steady"), Load::start(&site, 100));
        for _ in 0..4 {
            let (before, mut restarting) = (names(&site, "restarting").len(), instance(&site, "restarting"));
            until("some work", || names(&site, "restarting").len() > before + 20);
            restarting.stop();
        }
        let (sent, mut restarting) = (load.finish(), instance(&site, "restarting"));
        until("both to have all", || site.ledger().ends.len() >= 2 * sent);
        steady.stop();
        restarting.stop();
        assert_eq!(names(&site, "steady"), names(&site, "restarting"));
        assert_eq!(site.ledger().tally(sent), Tally { twice: sent, ..Tally::default() });
    }
}

#[test]
fn a_failure_is_retried_in_place_across_a_restart_and_holds_up_no_other() {
    let site = Site::on(&Cluster::shared(Version::V5), 1)
        .worker("broadcast: true, start_from: first, retry: {max: 2, backoff: 1500ms}");
    site.send("fail:9 a fail:1 b", &[]);
    let mut first = site.start();
    site.done(2);
    first.logs_times("to be retried", 2).stop();
    let mut second = site.start();
    site.done(3);
    until("the dead letter", || site.dead_letters() == 1);
    second.stop();
    assert_eq!(
        ["fail:9", "fail:1", "a", "b"].map(|name| site.attempts(name)),
        [vec![1, 2, 3], vec![1, 2], vec![1], vec![1]]
    );
    site.mqrun(&["dead", "list", "orders"]).exits(0, "fail:9");
    site.mqrun(&["dead", "replay", "orders"]).exits(2, "`seek`");
}

#[test]
fn a_group_pause_drains_every_instance_and_seek_moves_only_one() {
    let site = Site::on(&Cluster::shared(Version::V5), 2).worker("broadcast: true, start_from: first");
    site.send("gate", &[]);
    let mut instances = ["one", "other"].map(|name| member(&site, name));
    site.begun(2);
    let seek = || site.mqrun(&["seek", "orders", "--to", "first", "--state-dir", "one"]);
    seek().exits(1, "pause or stop it first");
    let mut pause = Process::spawn(site.command(program()).args(["pause", "orders", "--group"]));
    instances.iter_mut().for_each(|instance| _ = instance.logs("holding orders (group)"));
    sleep_ms(1000);
    assert!(pause.is_running());
    site.write("gate", "");
    assert_eq!(pause.wait(), 0);
    seek().ok();
    switch(&site, "resume").ok();
    site.send("a", &[]);
    until("the rest", || site.ledger().ends.len() == 5);
    instances.iter_mut().for_each(Process::stop);
    assert_eq!(["gate", "a"].map(|name| site.ledger().counts[name]), [3, 2]);
}

#[test]
fn offsets_that_are_damaged_or_newer_are_named_and_left_alone() {
    let site = Site::on(&Cluster::shared(Version::V5), 1).worker("broadcast: true");
    site.send("a b", &[]);
    let file = format!(".mqrun/broadcast.main.{}.json", site.topic);
    std::fs::create_dir(site.path(".mqrun")).unwrap();
    site.write(&file, "{");
    let mut instance = site.start();
    site.status_shows("it is damaged");
    site.write(&file, r#"{"version": 2}"#);
    site.status_shows("a newer mqrun wrote it");
    site.write(&file, format!(r#"{{"version": 1, "offsets": {{"{}/broker-a/0": 1}}}}"#, site.topic));
    site.done(1);
    instance.stop();
    assert_eq!(["a", "b"].map(|name| site.attempts(name).len()), [0, 1]);
}

#[test]
fn check_says_what_to_use_where_it_cannot_work() {
    let refusal = |broker: &str, settings: &str, why: &str| {
        let consumer = format!(
            "consumers: {{c: {{broker: main, topic: t, group: g, broadcast: true, handler: {{exec: x}}, {settings}}}}}"
        );
        Site::new(&format!("brokers: {{main: {{{broker}}}}}\n{consumer}")).mqrun(&["check"]).exits(2, why);
    };
    refusal("rabbitmq: 'amqp://127.0.0.1'", "", "a queue of its own");
    refusal("sql: 'sqlite://x.db'", "", "a topic for each instance");
    refusal("rocketmq: '127.0.0.1:1'", "dedup: {store: 'redis://127.0.0.1'}", "only one instance would run");
}

#[test]
fn a_new_instance_does_not_replay_the_topic() {
    let site = Site::on(&Cluster::shared(Version::V5), 1).worker("broadcast: true");
    site.send("old", &[]);
    let mut app = site.start();
    until("its queue", || site.queues_of(".mqrun") == 1);
    site.send("new", &[]);
    until("the new message", || site.attempts("new") == [1]);
    app.stop();
    assert!(site.attempts("old").is_empty());
}
