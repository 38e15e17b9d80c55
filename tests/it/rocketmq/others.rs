//! Messages from Apache's own producers, and members that subscribe otherwise.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::java::java;
use crate::support::*;

const SETTINGS: &str = "tags: 已付款, dedup: local, retry: {backoff: 1s}";

/// `printed` has a line for each message that the client has sent. Gives the id under which each one ran.
fn arrives_once(site: &Site, printed: &str) -> BTreeMap<String, String> {
    let mut ids = BTreeMap::new();
    for (name, id) in printed.lines().filter_map(|line| line.strip_prefix("sent|")?.split_once('|')) {
        let is_packed = ["LZ4", "ZSTD", "ZLIB"].contains(&name);
        let name = if is_packed { checksum(name.repeat(50_000).as_bytes()) } else { name.into() };
        ids.insert(name, id.to_owned());
    }
    ids.remove("rolled-back").unwrap();
    let mut app = site.start();
    site.done(ids.keys().filter(|name| !name.starts_with("dead")).count());
    app.stop();
    assert_eq!(site.ledger().counts.values().max(), Some(&1));
    for seen in site.seen() {
        let mut labels = json!([seen["tag"], seen["keys"], seen["properties"]]);
        if seen["name"] == "request" {
            for name in ["CORRELATION_ID", "REPLY_TO_CLIENT", "TTL"] {
                labels[2].as_object_mut().unwrap().remove(name).unwrap();
            }
        }
        assert_eq!(labels, json!(["已付款", ["订单-1", "second"], {"colour": "红"}]));
        let (id, got) = (ids.get_mut(seen["name"].as_str().unwrap()).unwrap(), seen["id"].as_str().unwrap());
        // The Go client gives the messages of a batch none.
        if id.is_empty() {
            *id = got.into();
        }
        assert_eq!(id, got, "{seen}");
    }
    assert_eq!(ids.values().collect::<BTreeSet<_>>().len(), ids.len());
    assert_eq!(site.attempts("fail:1:b"), [1, 2]);
    ids
}

#[test]
fn all_that_java_sends_arrives_once_and_keeps_its_id_as_a_retry_and_a_dead_letter() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let site = Site::on(&cluster, 4).worker(SETTINGS);
        let ids = arrives_once(&site, &Output::of(&mut java(&site, &cluster, "send")).ok());
        assert_eq!(ids.len(), 16);
        until("the dead letters", || site.dead_letters() == 2);
        site.mqrun(&["dead", "replay", "orders", "--id", &ids["dead:a"], "--id", &ids["dead:b"]])
            .exits(0, "replayed 2");
        let _app = site.start();
        until("the replays", || ["dead:a", "dead:b"].iter().all(|name| site.attempts(name) == [1, 1]));
        assert!(site.seen().iter().all(|seen| seen["id"] == ids[seen["name"].as_str().unwrap()]));
    }
}

#[test]
fn messages_that_java_gathers_into_a_batch_keep_their_own_keys() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let site = Site::on(&cluster, 1).worker("dedup: local, retry: {backoff: 1s}");
        Output::of(&mut java(&site, &cluster, "gather")).ok();
        let _app = site.start();
        site.done(4);
        assert_eq!(site.attempts("fail:1:c"), [1, 2]);
        for seen in site.seen() {
            let keys = if seen["name"] == "keyless" { json!([]) } else { json!([seen["name"]]) };
            assert_eq!(seen["keys"], keys, "{seen}");
        }
    }
}

#[test]
fn all_that_go_sends_arrives_once() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let site = Site::on(&cluster, 4).worker(SETTINGS);
        let mut send = site.command(format!("{ROOT}/target/go-sender"));
        let printed =
            Output::of(send.args([&cluster.name_server, &site.topic]).env("HOME", site.path(""))).ok();
        assert_eq!(arrives_once(&site, &printed).len(), 11);
    }
}

#[test]
fn retries_that_share_an_id_and_have_no_original_are_not_taken_for_one() {
    let cluster = Cluster::shared(Version::V5);
    let (mut site, broker) = (Site::on(&cluster, 1), &cluster.brokers[0]);
    broker.set_group(&site.topic, 1);
    // As a Java consumer sends them when a send-back fails.
    let properties =
        format!("UNIQ_KEY\u{1}BATCH\u{2}ORIGIN_MESSAGE_ID\u{1}BATCH\u{2}RETRY_TOPIC\u{1}{}\u{2}", site.topic);
    for body in ["a", "b"] {
        broker.send_with(&format!("%RETRY%{}", site.topic), 0, 0, &properties, body.as_bytes());
    }
    site.more_brokers = "next: {sql: 'sqlite://next.db'}".into();
    site.configure("", "dedup: local, handler: {forward: {broker: next}}");
    let last = format!("  last: {{broker: next, topic: {}, dedup: local, {}}}", site.topic, Site::WORKER);
    site.write("mqrun.yaml", site.read("mqrun.yaml") + &last);
    let _app = site.start();
    site.done(2);
}

#[test]
fn a_message_too_large_to_retry_is_dead_and_can_be_replayed_whole() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let (site, broker) = (Site::on(&cluster, 1).worker("retry: {backoff: 1s}"), &cluster.brokers[0]);
        let large = "x".repeat(32_640);
        broker.send_with(
            &site.topic,
            0,
            0,
            &format!("UNIQ_KEY\u{1}id-1\u{2}large\u{1}{large}\u{2}"),
            b"fail:1",
        );
        site.send("behind", &[]);
        let mut app = site.start();
        until("the offset to pass it", || {
            site.queues_of(".mqrun") == 1 && broker.committed(&site.topic, 0) == 2
        });
        site.status_shows("1 dead");
        until("the dead letter", || site.mqrun(&["dead", "list", "orders", "--json"]).ok().contains(&large));
        site.mqrun(&["dead", "replay", "orders"]).exits(0, "replayed 1");
        site.done(2);
        app.stop();
        let last = site.seen().pop().unwrap();
        assert_eq!(
            json!([last["id"], last["attempt"], last["properties"]]),
            json!(["id-1", 2, {"large": large}])
        );
    }
}

#[test]
fn beside_a_stock_client_it_skips_nothing_that_the_client_takes() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let site = Site::on(&cluster, 4).worker("tags: a");
        let mut stock = Process::spawn(&mut java(&site, &cluster, "consume"));
        until("the stock client", || cluster.brokers[0].members(&site.topic) == 1);
        let mut app = site.start();
        site.status_shows("takes messages that this one would skip");
        assert_eq!(site.queues_of(".mqrun"), 0);
        stock.end(SIGTERM);
        until("every queue", || site.queues_of(".mqrun") == 4);
        app.stop();
    }
}

#[test]
fn a_stock_client_that_skips_messages_is_named() {
    let cluster = Cluster::shared(Version::V5);
    let site = Site::on(&cluster, 4);
    let (_hooks, url) = site.stand_in("webhooks.py");
    site.configure(&format!("alerts: [{}]", alert("slack", &url, "every: 1s")), Site::WORKER);
    let stock = App::new(&site, Client::Java5, "quiet,tags=a");
    let mut stock = Process::spawn(&mut stock.command(&site, &cluster.name_server));
    stock.logs("the listener has started");
    let _app = site.start();
    site.alerted(&format!("takes `a` from {}, and this member takes `*`", site.topic));
    until("its share", || site.queues_of(".mqrun") == 2);
}
