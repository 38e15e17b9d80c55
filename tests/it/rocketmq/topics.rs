//! Several topics in one group.

use crate::support::*;

/// Two topics. The first site's file has a consumer for each, in one group, with the second's records in `refunds`.
fn two_topics(cluster: &Cluster, settings: &str) -> (Site, Site) {
    let site = Site::on(cluster, 4).worker(&format!("retry: {{backoff: 1s}}, {settings}"));
    let (refunds, group) = (Site::on(cluster, 4), &site.topic);
    let worker = "handler: {worker: [env, SEEN=refunds, python3, worker.py], processes: 1}";
    let second = format!(
        "  refunds: {{topic: {}, group: {group}, retry: {{backoff: 1s}}, {worker}}}\n",
        refunds.topic
    );
    site.write("mqrun.yaml", site.read("mqrun.yaml") + &second);
    (site, refunds)
}

fn names(site: &Site, file: &str) -> Vec<String> {
    let mut names: Vec<String> =
        site.json_lines(file).iter().map(|seen| seen["name"].as_str().unwrap().into()).collect();
    names.sort();
    names
}

#[test]
fn each_topic_and_its_retries_run_in_their_own_handler() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let (site, refunds) = two_topics(&cluster, "");
        site.send("order fail:1:order", &[]);
        refunds.send("refund fail:1:refund", &[]);
        let mut instance = site.start();
        site.done(4);
        assert_eq!(cluster.brokers[0].members(&site.topic), 1);
        site.mqrun(&["pause", "refunds"]).ok();
        until("both to leave", || cluster.brokers[0].members(&site.topic) == 0);
        site.mqrun(&["resume", "refunds"]).ok();
        site.send("next", &[]);
        site.done(5);
        instance.stop();
        assert_eq!(names(&site, "seen"), ["fail:1:order", "fail:1:order", "next", "order"]);
        assert_eq!(names(&site, "refunds"), ["fail:1:refund", "fail:1:refund", "refund"]);
    }
}

#[test]
fn a_group_with_two_topics_rolls_without_a_repeat() {
    let (site, refunds) = two_topics(&Cluster::shared(Version::V5), "concurrency: 16");
    let failing = |number| if number % 20 == 0 { format!("fail:1:{number}") } else { format!("r-{number}") };
    let (load, other) = (Load::start(&site, 50), Load::with_bodies(&refunds, 10, failing));
    let mut group = Group::new(&site, Member::Worker, 2);
    group.roll(4);
    let sent = load.finish() + other.finish();
    site.done(sent);
    (0..2).for_each(|_| group.leave());
    assert_eq!(site.ledger().tally(sent).twice, 0);
}

#[test]
fn one_handler_takes_a_list_of_topics() {
    let cluster = Cluster::shared(Version::V5);
    let (site, refunds) = (Site::on(&cluster, 2).worker("retry: {backoff: 1s}"), Site::on(&cluster, 2));
    let both = format!("topics: [{}, {}]", site.topic, refunds.topic);
    site.write("mqrun.yaml", site.read("mqrun.yaml").replace(&format!("topic: {}", site.topic), &both));
    site.send("order", &[]);
    refunds.send("fail:1", &[]);
    let mut instance = site.start();
    site.done(2);
    instance.stop();
    for seen in site.seen() {
        assert_eq!(&seen["topic"], if seen["name"] == "order" { &site.topic } else { &refunds.topic });
    }
    assert_eq!(site.attempts("fail:1"), [1, 2]);
}

#[test]
fn a_retry_of_a_topic_that_the_member_lacks_waits_for_one_that_has_it() {
    let (site, refunds) = two_topics(&Cluster::shared(Version::V5), "");
    let whole = site.read("mqrun.yaml").replace("backoff: 1s", "backoff: 5s");
    site.write("mqrun.yaml", &whole);
    refunds.send("fail:1", &[]);
    let mut instance = site.start();
    instance.logs("to be retried").stop();

    site.configure("", Site::WORKER);
    let mut instance = site.start();
    site.status_shows(&refunds.topic);
    site.send("order", &[]);
    site.done(1);
    site.write("mqrun.yaml", &whole);
    site.mqrun(&["reload"]).ok();
    site.done(2);
    instance.stop();
    assert_eq!(names(&site, "seen"), ["order"]);
    assert_eq!(names(&site, "refunds"), ["fail:1", "fail:1"]);
}
