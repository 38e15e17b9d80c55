//! A program that differs from the file.

use super::site;
use crate::support::*;

/// The consumer is held with this advice, and gets every message once the file has these settings.
#[track_caller]
fn is_held_until(client: Client, options: &str, [wrong, right]: [&str; 2], advice: &str) {
    let site = site(client, options, wrong);
    site.send("a b", &["--tag", "paid", "--property", "amount=5"]);
    let mut instance = site.spawn(&[]);
    instance.logs(advice);
    site.status_shows(advice);
    assert_eq!(Cluster::shared(Version::V5).brokers[0].members(&site.topic), 0);
    assert!(site.ledger().begins.is_empty());
    site.supervise(&App::new(&site, client, options), right);
    site.mqrun(&["reload"]).ok();
    site.done(2);
    instance.stop();
    site.assert_exactly_once(2);
}

#[test]
fn other_tags_hold_the_consumer() {
    is_held_until(Client::Java5, "tags=paid || sent", ["tags: sent", "tags: 'sent||paid'"], "write `tags: ");
}

#[test]
fn another_filter_holds_the_consumer() {
    is_held_until(Client::Java4, "sql=amount > 1", ["", "filter: amount > 1"], "write `filter: ");
}

#[test]
fn an_order_that_the_file_lacks_holds_the_consumer() {
    is_held_until(Client::Go, "orderly", ["", "ordered: true"], "add `ordered: true`, or `order_by`");
}

#[test]
fn a_batch_that_is_too_large_holds_the_consumer() {
    is_held_until(Client::Java5, "batch=2", ["batch: 5", "batch: 2"], "write `batch: 2`");
}

#[test]
fn another_group_on_a_supervised_topic_is_named_and_supervised_once_the_file_has_it() {
    let site = Site::on(&Cluster::shared(Version::V5), 1);
    let topic = &site.topic;
    site.supervise(&App::new(&site, Client::Java5, "").and(&format!("{topic}-audit,{topic}")), "");
    let mut instance = site.spawn(&[]);
    instance.logs(&format!("group {topic}-audit also reads {topic}"));
    let log = instance.log();
    let entry = log.split_once("add a consumer with `").unwrap().1.split_once('`').unwrap().0;
    site.write("mqrun.yaml", format!("{}  audit: {entry}\n", site.read("mqrun.yaml")));
    assert!(site.mqrun(&["reload"]).text.contains("needs a restart"));
    instance.stop();
    site.send("a", &[]);
    let mut instance = site.start();
    until("both groups", || site.attempts("a") == [1, 1]);
    instance.stop();
}

#[test]
fn a_new_group_starts_where_its_listener_would() {
    let site = site(Client::Java5, "from=TIMESTAMP", "");
    site.send("old", &[]);
    let mut instance = site.spawn(&[]);
    instance.logs("add that time as `start_from`");
    site.supervise(&App::new(&site, Client::Java5, "from=TIMESTAMP"), "start_from: first");
    site.mqrun(&["reload"]).ok();
    site.done(1);
    instance.stop();
}

#[test]
fn check_refuses_a_listener_that_cannot_work() {
    let refusal =
        |top: &str, why: &str| Site::local().with(top, Site::LISTENER).mqrun(&["check"]).exits(2, why);
    refusal("resources: {app: {command: 'true'}}", "RocketMQ");
    refusal("brokers: {main: {rocketmq: '127.0.0.1:1'}}", "app");
    refusal("brokers: {main: {rocketmq: '127.0.0.1:1', gateway: '0.0.0.0:9877'}}", "127.0.0.1");
}
