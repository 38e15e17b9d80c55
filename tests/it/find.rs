//! `mqrun find`, and the errors and choice of dead letters.

use serde_json::Value;

use crate::support::*;

fn find(site: &Site, option: &str, value: &str) -> Vec<Value> {
    let text = site.mqrun(&["find", "orders", option, value, "--json"]).text;
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// Each as its body and its state.
#[track_caller]
fn until_found(site: &Site, key: &str, wanted: &[&str]) {
    until(&format!("{wanted:?}"), || {
        let state = |found: &Value| {
            format!("{} {}", found["body"].as_str().unwrap(), found["state"].as_str().unwrap())
        };
        let mut all: Vec<String> = find(site, "--key", key).iter().map(state).collect();
        all.sort();
        all == wanted
    });
}

fn sites() -> impl Iterator<Item = Site> {
    let rocket = [Version::V5, Version::V4].into_iter().map(|version| Site::on(&Cluster::shared(version), 2));
    rocket.chain(Kind::DATABASES.into_iter().map(Site::on_sql))
}

#[test]
fn a_message_is_found_waiting_passed_in_retry_and_dead() {
    for site in sites() {
        let is_log = site.read("mqrun.yaml").contains("rocketmq");
        site.configure("", &format!("retry: {{backoff: 1s}}, {}", Site::WORKER));
        site.send("a dead fail:1 later:1h", &["--key", "x", "--key", "o_1%"]);
        // "Aa" and "BB" have one hash in Java.
        site.send("other", &["--key", "Aa", "--key", "o-1x"]);
        site.send("delayed", &["--key", "BB", "--delay", "1h"]);
        until_found(&site, "o_1%", &["a waiting", "dead waiting", "fail:1 waiting", "later:1h waiting"]);
        until_found(&site, "BB", &["delayed waiting"]);
        let mut app = site.start();
        site.done(3);
        let all = ["a passed", "dead dead", "fail:1 passed", "later:1h retry"];
        let kept: Vec<&str> = all.into_iter().filter(|one| is_log || !one.ends_with("passed")).collect();
        until_found(&site, "o_1%", &kept);
        app.stop();

        let id = site.seen().iter().find(|seen| seen["name"] == "dead").unwrap()["id"]
            .as_str()
            .unwrap()
            .to_owned();
        let shown = site.mqrun(&["find", "orders", "--id", &format!(" {id} ")]).ok();
        assert_in_order(
            &shown,
            &[&format!("dead: {id} in "), "attempt 1, died", "key o_1%", "error: told to\\ndie"],
        );
        site.mqrun(&["dead", "replay", "orders"]).exits(0, "replayed 1");
        until("the replay", || find(&site, "--id", &id)[0]["state"] == "waiting");
        site.mqrun(&["find", "orders", "--key", "o-2"]).exits(1, "found no such message");
        site.mqrun(&["find", "orders"]).exits(2, "--key");
    }
}

#[test]
fn on_rocketmq_a_retry_in_place_and_another_tag_are_told_apart_from_the_passed() {
    let settings = "tags: paid, order_by: keys, retry: {max: forever, backoff: [10ms, 1h]}";
    let site = Site::on(&Cluster::shared(Version::V5), 1).worker(settings);
    site.send("stuck behind", &["--key", "one", "--key", "all", "--tag", "paid"]);
    site.send("beside", &["--key", "two", "--key", "all", "--tag", "paid"]);
    site.send("refund", &["--key", "all", "--tag", "refunded"]);
    let mut app = site.start();
    until_found(&site, "all", &["behind waiting", "beside passed", "refund filtered", "stuck retry"]);
    app.stop();
}

#[test]
fn dead_letters_keep_their_error_and_are_chosen_by_it_and_by_key() {
    for site in sites().chain([Site::on_rabbit("classic")]) {
        site.configure("", &format!("retry: 0, {}", Site::WORKER));
        site.send("dead:1 fail:9:1", &["--key", "o-1"]);
        site.send("dead:2 fail:9:2", &["--key", "o-2"]);
        let mut app = site.start();
        until("the dead letters", || site.dead_letters() == 4);
        app.stop();
        until_found(&site, "o-1", &["dead:1 dead", "fail:9:1 dead"]);
        let list = |options: &[&str]| site.mqrun(&[&["dead", "list", "orders"], options].concat()).ok();
        assert_in_order(
            &list(&["--key", "o-2", "--error", "TO FAIL"]),
            &["error: told to fail", "fail:9:2", "1 dead"],
        );
        site.mqrun(&["dead", "replay", "orders", "--error", "die"]).exits(0, "replayed 2");
        site.mqrun(&["dead", "replay", "orders", "--key", "o-1", "--key", "o-3"]).exits(0, "replayed 1");
        assert_in_order(&list(&[]), &["fail:9:2", "1 dead"]);
    }
}

#[test]
fn a_replay_refuses_a_group_whose_broker_would_drop_it() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let site = Site::on(&cluster, 1);
        site.send("dead", &[]);
        let mut app = site.start();
        until("the dead letter", || site.dead_letters() == 1);
        app.stop();
        cluster.brokers[0].set_group(&site.topic, 0);
        until("its route", || site.mqrun(&["dead", "list", "orders"]).ok().contains("1 dead"));
        site.mqrun(&["dead", "replay", "orders"]).exits(1, "retryQueueNums 0");
        site.mqrun(&["check", "--connect"]).exits(1, "retryQueueNums 0");
        site.mqrun(&["dead", "list", "orders"]).exits(0, "1 dead");
    }
}

#[test]
fn a_replay_sends_back_a_marker_that_another_has_left_between_its_own() {
    let cluster = Cluster::shared(Version::V5);
    let site = Site::on(&cluster, 1).worker("retry: 0");
    site.write("outage", "");
    site.send("a b c", &[]);
    let mut app = site.start();
    until("the dead letters", || site.mqrun(&["dead", "list", "orders"]).ok().contains("3 dead"));
    site.remove("outage");
    let mut replay =
        Process::spawn(site.command(program()).args(["dead", "replay", "orders", "--rate", "1"]));
    until("the first marker", || site.dead_letters() > 3);
    replay.signal(SIGSTOP);
    let properties =
        format!("UNIQ_KEY\u{1}left\u{2}RETRY_TOPIC\u{1}{}\u{2}__MQRUN_REPLAY_OF\u{1}99\u{2}", site.topic);
    let topic = format!("%DLQ%{}", site.topic);
    let fields = serde_json::json!({"a": "t", "b": topic, "c": "TBW102", "d": 4, "e": 0, "f": 0, "g": 0, "h": 0, "i": properties, "j": -1});
    cluster.brokers[0].ask(310, fields, b"left");
    assert_eq!(replay.end(SIGCONT), 0);
    site.done(4);
    app.stop();
    assert_eq!(site.attempts("left"), [1]);
}
