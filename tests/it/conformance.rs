//! What every broker must do alike.

use serde_json::json;

use crate::support::*;

macro_rules! on_every_broker {
    ($($test:ident),* $(,)?) => {
        on_every_broker!(@ local, Site::local(), $($test)*);
        on_every_broker!(@ rocketmq_5, Site::on(&Cluster::shared(Version::V5), 4), $($test)*);
        on_every_broker!(@ rocketmq_4, Site::on(&Cluster::shared(Version::V4), 4), $($test)*);
        on_every_broker!(@ mariadb, Site::on_sql(Kind::MariaDb), $($test)*);
        on_every_broker!(@ mysql_8, Site::on_sql(Kind::MySql), $($test)*);
        on_every_broker!(@ rabbitmq_4_classic, Site::at_rabbit(&Place::new(Kind::RabbitMq4), "classic"), $($test)*);
        on_every_broker!(@ rabbitmq_4_quorum, Site::at_rabbit(&Place::new(Kind::RabbitMq4), "quorum"), $($test)*);
        on_every_broker!(@ postgres, Site::on_sql(Kind::Postgres), $($test)*);
        on_every_broker!(@ rabbitmq_classic, Site::on_rabbit("classic"), $($test)*);
        on_every_broker!(@ rabbitmq_quorum, Site::on_rabbit("quorum"), $($test)*);
    };
    (@ $broker:ident, $site:expr, $($test:ident)*) => {
        mod $broker {
            use crate::support::*;
            $(#[test] fn $test() { super::$test($site) })*
        }
    };
}

on_every_broker!(
    a_message_keeps_its_fields_across_a_retry,
    any_body_arrives_intact,
    failures_are_retried_and_then_dead,
    an_undecodable_message_is_dead_and_its_neighbours_run,
    only_the_chosen_tags_run,
    restarts_under_load_repeat_nothing,
    only_a_stuck_handler_runs_again,
    a_crash_loses_nothing,
    an_ordered_failure_holds_what_is_behind_it,
    a_delayed_message_is_not_early,
    a_small_prefetch_still_delivers_all,
    a_stuck_key_blocks_no_other_across_a_restart_until_it_is_skipped,
    batches_fill_under_a_backlog_and_each_message_has_its_own_outcome,
    an_ordered_message_dies_although_a_breaker_holds_between_its_attempts,
    a_lifted_hold_cuts_nothing_off_and_consuming_goes_on,
);

fn a_stuck_key_blocks_no_other_across_a_restart_until_it_is_skipped(site: Site) {
    let site = site.worker("order_by: 'regex:^[a-z]', concurrency: 8, retry: {max: forever, backoff: 200ms}");
    if site.read("mqrun.yaml").contains("quorum") {
        return drop(site.mqrun(&["check"]).exits(2, "a quorum queue can move those that are given back"));
    }
    // They share a queue.
    let numbered = |numbers: std::ops::Range<usize>| {
        numbers.map(|n| format!("{}-{n} ", ["a", "b", "s"][n % 3])).collect::<String>()
    };
    site.send(&format!("stuck {}", numbered(0..90)), &["--key", "one"]);
    for done in [20, 60] {
        let mut app = site.start_with(&[("WORK_MS", "20")]);
        site.done(done);
        app.stop();
    }
    let mut app = site.start();
    site.status_shows("30 wait behind it");
    let status = site.status()["consumers"][0].clone();
    assert_eq!(json!([status["blocked_keys"], status["blocked"][0]["key"]]), json!([1, "s"]));
    assert_eq!(site.ledger().counts.len(), 60);
    site.mqrun(&["skip", "orders", "--id", status["blocked"][0]["id"].as_str().unwrap()]).ok();
    site.done(90);
    app.stop();
    let ledger = site.ledger();
    assert_eq!((ledger.tally(90).twice, ledger.out_of_order(), site.dead_letters()), (0, 0, 1));
}

fn batches_fill_under_a_backlog_and_each_message_has_its_own_outcome(site: Site) {
    let site = site.worker("concurrency: 2, batch: {size: 20, wait: 6s}, retry: {backoff: 1s}");
    site.send_numbers(0..98);
    site.send("fail:1 dead", &[]);
    let mut app = site.start();
    site.done(99);
    site.status_shows("6 batches");
    app.stop();
    assert_eq!(site.ledger().batch_sizes, [20, 20, 20, 20, 20, 1]);
    assert_eq!((site.attempts("fail:1"), site.retries(), site.dead_letters()), (vec![1, 2], 1, 1));
}

fn an_ordered_message_dies_although_a_breaker_holds_between_its_attempts(site: Site) {
    let site =
        site.worker("ordered: true, retry: {max: 3, backoff: 10ms}, breaker: {failures: 1, cooldown: 300ms}");
    site.send("stuck behind", &["--key", "one"]);
    let mut app = site.start();
    until("the fourth attempt", || site.attempts("stuck").len() >= 4);
    assert_eq!(site.attempts("stuck"), [1, 2, 3, 4]);
    site.done(1);
    app.stop();
    assert_eq!(site.dead_letters(), 1);
}

fn a_lifted_hold_cuts_nothing_off_and_consuming_goes_on(site: Site) {
    let site = site.with("grace: 3s", Site::WORKER);
    site.send("gate", &[]);
    let mut app = site.start();
    site.begun(1);
    app.signal(SIGTTOU);
    app.logs("draining: 1 running").signal(SIGTTIN);
    site.send_numbers(0..20);
    site.done(20);
    sleep_ms(3200);
    site.write("gate", "");
    site.done(21);
    app.stop();
    site.assert_exactly_once(21);
}

fn a_message_keeps_its_fields_across_a_retry(site: Site) {
    let site = site.worker("retry: {backoff: 1s}");
    let options = ["--tag", "已付款", "--key", "订单-1", "--key", "b", "--property", "colour=red; $(x)"];
    let sent = site.mqrun(&[&["send", &site.topic, "fail:1"], &options[..]].concat()).ok();
    let mut app = site.start();
    site.done(1);
    app.stop();
    assert_eq!(site.attempts("fail:1"), [1, 2]);
    for seen in site.seen() {
        assert_eq!(format!("sent {}\n", seen["id"].as_str().unwrap()), sent);
        let fields = json!([seen["topic"], seen["tag"], seen["keys"], seen["properties"], seen["sent_at"]]);
        assert_eq!(
            fields,
            json!([site.topic, "已付款", ["订单-1", "b"], {"colour": "red; $(x)"}, site.seen()[0]["sent_at"]])
        );
    }
}

fn any_body_arrives_intact(site: Site) {
    let site = site.with("", r#"handler: {exec: 'cat > got.$MQ_KEYS && echo end $MQ_KEYS 0 >> ledger'}"#);
    let mut noise = vec![0; 4 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let bodies = [
        ("empty", Vec::new()),
        ("binary", vec![0, 0xff, b'\n', 0xc3]),
        ("noise", noise),
        ("text", "文".repeat(1 << 20).into()),
    ];
    for (key, body) in &bodies {
        site.send_input(body, &["--file", "-", "--key", key]).ok();
    }
    let mut app = site.start();
    site.done(bodies.len());
    app.stop();
    for (key, body) in &bodies {
        assert!(std::fs::read(site.path(&format!("got.{key}"))).unwrap() == *body, "{key}");
    }
}

fn failures_are_retried_and_then_dead(site: Site) {
    let site = site.worker("retry: {max: 2, backoff: 1s}");
    site.send("fail:2 fail:9 dead fine", &[]);
    let mut app = site.start();
    site.done(2);
    until("two dead letters", || site.dead_letters() == 2);
    app.stop();
    assert_eq!(
        ["fail:2", "fail:9", "dead", "fine"].map(|name| site.attempts(name)),
        [vec![1, 2, 3], vec![1, 2, 3], vec![1], vec![1]]
    );
    assert!(app.log().contains(r"dead: told to\ndie"), "a handler's text must stay on its line");
}

fn an_undecodable_message_is_dead_and_its_neighbours_run(site: Site) {
    let site = site.worker("");
    site.send_numbers(0..8);
    site.send_undecodable();
    site.send_numbers(8..16);
    let mut app = site.start();
    site.done(16);
    until("the dead letter", || site.dead_letters() == 1);
    app.logs("cannot be decoded").stop();
    site.assert_exactly_once(16);
}

fn only_the_chosen_tags_run(site: Site) {
    // `Aa` and `BB` have one hash, which is all that RocketMQ compares.
    let site = site.worker("tags: 'Aa ||refunded', ordered: true");
    if site.read("mqrun.yaml").contains("rabbitmq") {
        return drop(site.mqrun(&["run"]).exits(2, "RabbitMQ cannot filter a queue"));
    }
    site.send("untagged", &["--key", "k"]);
    for tag in ["BB", "Aa", "other", "refunded"] {
        site.send(tag, &["--tag", tag, "--key", "k"]);
    }
    let mut app = site.start();
    site.done(2);
    app.stop();
    assert_eq!(site.seen().iter().map(|seen| &seen["name"]).collect::<Vec<_>>(), ["Aa", "refunded"]);
}

fn restarts_under_load_repeat_nothing(site: Site) {
    let site = site.worker("concurrency: 16");
    site.send_numbers(0..2000);
    for done in [200, 500, 900, 1400, 2000] {
        let mut app = site.start_with(&[("WORK_MS", "20")]);
        site.done(done);
        app.stop();
    }
    site.assert_exactly_once(2000);
    assert_eq!(site.retries(), 0);
}

fn only_a_stuck_handler_runs_again(site: Site) {
    let site = site.with("grace: 300ms", &format!("concurrency: 8, {}", Site::WORKER));
    site.send("gate", &[]);
    site.send_numbers(0..3000);
    let mut app = site.start();
    site.done(3000);
    assert_eq!(app.end(SIGUSR2), 3);
    site.write("gate", "");
    let mut app = site.start();
    site.done(3001);
    app.stop();
    assert_eq!(site.ledger().tally(3001), Tally { missing: 0, twice: 0, cut_off: 1 });
    assert_eq!(site.attempts("gate").len(), 2);
}

fn a_crash_loses_nothing(site: Site) {
    let site = site.worker("concurrency: 8");
    site.send("gate", &[]);
    site.send_numbers(0..600);
    let mut app = site.start_with(&[("WORK_MS", "20")]);
    site.done(200);
    app.end(SIGKILL);
    site.write("gate", "");
    let mut app = site.start();
    // Well within the life of the dead member's claims, so this shows that they were freed.
    within(std::time::Duration::from_secs(25), "the rest", || site.ledger().counts.len() == 601);
    app.stop();
}

fn an_ordered_failure_holds_what_is_behind_it(site: Site) {
    let site = site.worker("ordered: true, retry: {max: 2, backoff: 50ms}");
    site.send("a fail:2 b fail:9 c dead d", &["--key", "one"]);
    let mut app = site.start();
    site.done(5);
    app.stop();
    let order: Vec<String> = site.ledger().begins.iter().map(|(body, _)| body.clone()).collect();
    assert_eq!(order.join(" "), "a fail:2 fail:2 fail:2 b fail:9 fail:9 fail:9 c dead d");
    until("two dead letters", || site.dead_letters() == 2);
}

fn a_delayed_message_is_not_early(site: Site) {
    let site = site.worker("");
    let (mut app, before) = (site.start(), now_ms());
    site.send("later", &["--delay", "2500ms"]);
    site.done(1);
    app.stop();
    assert!(site.ledger().begins[0].1 >= before + 2500);
}

fn a_small_prefetch_still_delivers_all(site: Site) {
    let site = site.worker("prefetch: {messages: 1, bytes: 1B}");
    site.send_numbers(0..100);
    let mut app = site.start();
    site.done(100);
    app.stop();
    site.assert_exactly_once(100);
}
