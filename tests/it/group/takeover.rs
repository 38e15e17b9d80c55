//! Members that die or freeze, and do not come back in time.

use super::member;
use crate::support::*;

super::on_each_kind!(a_frozen_members_work_moves_on_and_it_wakes_to_repeat_only_what_it_was_running);

/// Without a takeover, RocketMQ would wait for 120 s, which is longer than a test does.
fn a_frozen_members_work_moves_on_and_it_wakes_to_repeat_only_what_it_was_running(site: Site) {
    let site = site.worker("ordered: true, session_timeout: 5s");
    site.send("gate", &["--key", "k"]);
    let mut frozen = member(&site, "frozen");
    site.begun(1);
    site.send("k-1 k-2 k-3", &["--key", "k"]);
    sleep_ms(500);
    frozen.signal(SIGSTOP);
    let mut taker = member(&site, "taker");
    site.begun(2);
    site.write("gate", "");
    site.done(4);
    frozen.signal(SIGCONT);
    sleep_ms(3000);
    taker.stop();
    site.send("k-4", &["--key", "k"]);
    site.done(5);
    frozen.stop();
    assert_eq!(site.ledger().tally(5), Tally { twice: 1, ..Tally::default() });
    assert_eq!(site.ledger().out_of_order(), 0);
}

#[test]
fn a_long_drain_is_not_taken_for_a_death() {
    let site = Site::on(&Cluster::shared(Version::V5), 1).worker("session_timeout: 5s");
    site.send("gate", &[]);
    let mut old = member(&site, "old");
    site.begun(1);
    old.signal(SIGUSR2);
    let mut new = member(&site, "new");
    sleep_ms(7000);
    site.write("gate", "");
    assert_eq!(old.wait(), 0);
    site.send("a", &[]);
    site.done(2);
    new.stop();
    site.assert_exactly_once(2);
}

#[test]
fn a_member_that_was_frozen_through_a_seek_does_not_undo_it() {
    let site = Site::on(&Cluster::shared(Version::V5), 1).worker("session_timeout: 5s");
    site.send_numbers(0..10);
    let (broker, mut frozen) = (Cluster::shared(Version::V5).brokers.remove(0), member(&site, "frozen"));
    site.done(10);
    until("the commit", || broker.committed(&site.topic, 0) == 10);
    frozen.signal(SIGSTOP);
    super::switch(&site, "pause").ok();
    // As `mqadmin` would, since `seek` waits for the broker to drop the member.
    let fields = serde_json::json!({"consumerGroup": site.topic, "topic": site.topic, "queueId": 0, "commitOffset": 4});
    broker.ask(15, fields, b"");
    super::switch(&site, "resume").ok();
    frozen.signal(SIGCONT);
    until("the rest to run again", || site.ledger().ends.len() == 16);
    frozen.stop();
}

#[test]
fn a_dead_members_dedup_claim_ends_with_its_session() {
    let (mut site, store) = (Site::on_rabbit("classic"), Place::new(Kind::Postgres));
    let name = site.store(&store);
    site.configure("session_timeout: 5s", &format!("dedup: {{store: {name}}}, {}", Site::WORKER));
    site.send("gate", &[]);
    let mut dead = member(&site, "dead");
    site.begun(1);
    dead.end(SIGKILL);
    let now = "CAST(extract(epoch FROM now()) * 1000 AS BIGINT)";
    assert_eq!(store.sql(&format!("SELECT count(*) FROM mqrun_claims WHERE ends_at <= {now} + 5000")), [1]);
    site.write("gate", "");
    let mut taker = member(&site, "taker");
    site.done(1);
    taker.stop();
}

#[test]
fn a_session_timeout_that_cannot_be_kept_is_refused() {
    Site::local()
        .worker("session_timeout: 2s")
        .mqrun(&["check"])
        .exits(2, "consumers.orders.session_timeout: must be at least 5s");
    Site::local().with("session_timeout: 2m", Site::WORKER).mqrun(&["check"]).exits(2, "at most 60s");
}
