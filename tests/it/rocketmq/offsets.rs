//! Where a group starts, and what happens when its offsets are moved or overtaken.

use serde_json::json;

use crate::support::*;

fn on_both(test: fn(&Cluster)) {
    [Version::V5, Version::V4].map(Cluster::shared).iter().for_each(test);
}

fn names(site: &Site) -> Vec<String> {
    let mut names: Vec<String> = site.ledger().ends.iter().map(|(name, _)| name.clone()).collect();
    names.sort();
    names
}

#[test]
fn start_from_last_is_for_a_new_group_only() {
    on_both(|cluster| {
        let site = Site::on(cluster, 4).worker("start_from: last");
        site.send_numbers(0..8);
        until("the broker to index them", || {
            (0..4).all(|queue| cluster.brokers[0].end(&site.topic, queue) == 2)
        });
        let mut app = site.start();
        until("its queues", || site.queues_of(".mqrun") == 4);
        app.stop();
        // Two of these land on queues that the group has never seen.
        cluster.set_topic(&site.topic, 6);
        site.send("a b c d e f", &[]);
        let mut app = site.start();
        site.done(6);
        app.stop();
        assert_eq!(names(&site), ["a", "b", "c", "d", "e", "f"]);
    });
}

#[test]
fn start_from_a_time_skips_only_what_is_older() {
    on_both(|cluster| {
        let site = Site::on(cluster, 2);
        site.send_numbers(0..8);
        sleep_ms(500);
        let time = humantime::format_rfc3339_millis(std::time::SystemTime::now());
        sleep_ms(2000);
        site.send("a b c", &["--key", "one"]);
        let site = site.worker(&format!("start_from: '{time}'"));
        let mut app = site.start();
        until("the newer ones", || {
            ["a", "b", "c"].iter().all(|name| site.ledger().counts.contains_key(*name))
        });
        until("its queues", || site.queues_of(".mqrun") == 2);
        app.stop();
        assert_eq!(names(&site), ["a", "b", "c"]);
    });
}

#[test]
fn members_that_found_a_group_together_repeat_nothing() {
    on_both(|cluster| {
        let site = Site::on(cluster, 16).with("", "concurrency: 16");
        site.send_numbers(0..800);
        let group = Group::new(&site, Member::Rust, 0);
        let mut members = ["a", "b", "c", "d"].map(|state_dir| group.spawn(state_dir));
        site.done(800);
        members.iter_mut().for_each(|member| member.logs("running").stop());
        site.assert_exactly_once(800);
        assert!((0..16).all(|queue| cluster.brokers[0].committed(&site.topic, queue) == 50));
    });
}

#[test]
fn an_operator_can_reset_a_running_group() {
    on_both(|cluster| {
        let site = Site::on(cluster, 2).worker("");
        site.send_numbers(0..20);
        let mut app = site.start();
        site.done(20);
        until("the commits", || (0..2).all(|queue| cluster.brokers[0].committed(&site.topic, queue) == 10));
        cluster.admin(&["resetOffsetByTime", "-g", &site.topic, "-t", &site.topic, "-s", "1000"]);
        until("each to run again", || site.ledger().ends.len() >= 40);
        app.logs("was reset from offset 10 to 0").stop();
        assert!(site.ledger().counts.values().all(|count| *count == 2));
    });
}

#[test]
fn an_offset_past_the_end_is_brought_back() {
    on_both(|cluster| {
        let (site, broker) = (Site::on(cluster, 1).worker(""), &cluster.brokers[0]);
        site.send("old", &[]);
        broker.set_group(&site.topic, 1);
        let commit =
            json!({"consumerGroup": site.topic, "topic": site.topic, "queueId": 0, "commitOffset": 500});
        broker.ask(15, commit, b"");
        let mut app = site.start();
        app.logs("offset 500 lies past its end");
        site.send("new", &[]);
        until("the new one", || site.ledger().counts.contains_key("new"));
        app.stop();
    });
}

#[test]
fn deleted_offsets_are_reported_and_passed() {
    let small_files = ["mappedFileSizeCommitLog=65536", "fileReservedTime=0", "cleanResourceInterval=500"];
    let cluster = Cluster::own(Version::V5, &small_files);
    let (site, broker) = (Site::on(&cluster, 1).worker(""), &cluster.brokers[0]);
    site.send("first", &[]);
    let mut app = site.start();
    site.done(1);
    app.stop();
    // Another group is still handling a message when it is deleted.
    let late = Site::on(&cluster, 1)
        .with("", "handler: {exec: 'touch began; until [ -e gate ]; do sleep 0.1; done; exit 1'}");
    late.send("doomed", &[]);
    let mut handling = late.start();
    until("it to begin", || late.path("began").exists());
    (0..20).for_each(|batch| site.send_numbers(batch * 50..batch * 50 + 50));
    // The broker first looks for old files a minute after it starts.
    broker.ask(329, json!({}), b"");
    within(std::time::Duration::from_secs(180), "old files to go", || broker.start(&site.topic, 0) > 1);
    let mut app = site.start();
    until("the last one", || site.ledger().counts.contains_key("n-999"));
    app.logs("offsets 1 to ").logs("were deleted by the broker before they were consumed").stop();
    late.write("gate", "");
    handling.logs("the broker has deleted the original").stop();
    until("the dead letter", || late.dead_letters() == 1);
}

#[test]
fn a_reset_frees_a_queue_whose_prefetch_is_full() {
    let cluster = Cluster::shared(Version::V5);
    let site =
        Site::on(&cluster, 1).worker("ordered: true, prefetch: 2, retry: {max: forever, backoff: 200ms}");
    site.send("fail:9999 a b c d", &[]);
    let mut app = site.start();
    site.begun(1);
    cluster.admin(&["resetOffsetByTime", "-g", &site.topic, "-t", &site.topic, "-s", "-1"]);
    app.logs("was reset from offset 0 to 5").stop();
}
