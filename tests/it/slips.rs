//! Files and input that would silently mean something else than they seem to.

use crate::support::*;

const ROCKET: &str = "brokers: {main: {rocketmq: '127.0.0.1:1'}}\n";

fn check(top: &str, settings: &str) -> Output {
    Site::new(&format!("{top}consumers:\n  a:\n    topic: t\n    handler: {{exec: cat}}\n    {settings}\n"))
        .mqrun(&["check"])
}

#[test]
fn tags_that_would_match_nothing_are_refused() {
    for tags in [
        "paid，refunded",
        "paid、refunded",
        "paid refunded",
        "paid or refunded",
        "paid;refunded",
        "paid && refunded",
        "paid｜｜refunded",
        "paid/refunded",
        "pa*",
        "'paid' || 'refunded'",
    ] {
        check("", &format!("tags: \"{tags}\"")).exits(2, "as in `paid || refunded`");
    }
    for list in ["[]", "['a || b']", "[a, '*']"] {
        check("", &format!("tags: {list}")).exits(2, "each item of the list is one tag");
    }
    check("", "tags: 已付款 || +86")
        .exits(0, r#"a takes messages with the tag "+86" or "已付款" from t on local"#);
}

#[test]
fn a_list_holds_tags_with_any_character() {
    let site = Site::local().worker("tags: [paid in full, 'a;b']");
    for tag in ["paid", "paid in full", "a;b"] {
        site.mqrun(&["send", "orders", tag, "--tag", tag]).ok();
    }
    let mut app = site.start();
    site.done(2);
    app.stop();
    assert!(site.attempts("paid").is_empty());
}

#[test]
fn a_string_commands_variables_are_the_shells_alone() {
    let script =
        r#"printf "%s\n" ${ONE} ${TWO} "${MQ_TAG:-untagged}" > got; tr "\0" " " < /proc/${$}/cmdline > ps"#;
    for command in [format!("'{script}'"), format!("[sh, -c, '{script}']")] {
        let site = Site::local().with("", &format!("handler: {{exec: {command}}}"));
        site.send("a", &["--tag", "paid"]);
        let mut app = site.start_with(&[("ONE", "s3$cret9"), ("TWO", "ab&Xk29")]);
        site.status_shows("1 acked");
        app.stop();
        assert_eq!(site.read("got"), "s3$cret9\nab&Xk29\npaid\n");
        let shown = site.read("ps") + &app.log();
        assert!(shown.contains("${ONE}") && !shown.contains("cret9") && !shown.contains("Xk29"), "{shown}");
    }
}

#[test]
fn a_command_that_was_written_for_two_expansions_is_refused() {
    for (command, step) in
        [("echo $${MQ_TAG}", "write `$` in place of `$$`"), ("psql -c 'drop ${TABLE}'", "double")]
    {
        check(&format!("resources:\n  db:\n    command: {command}\n"), "").exits(2, step);
    }
    check("resources:\n  db:\n    command: |\n      # it's fine\n      echo \"'${HOME}'\" '$1'\n", "").ok();
}

#[test]
fn consumers_that_would_split_their_messages_are_refused() {
    check("", "group: inventory").exits(2, "or write `broker: local`");
    let two = |top: &str, group: &str, second: &str| {
        let file = format!(
            "{top}consumers:\n  a: {{topic: t, {group} handler: {{exec: cat}}}}\n  b: {{topic: t, {group} handler: {{exec: {second}}}}}"
        );
        Site::new(&file).mqrun(&["check"])
    };
    for (top, group) in
        [("", ""), (ROCKET, "group: g,"), ("brokers: {main: {rabbitmq: 'amqp://localhost'}}\n", "")]
    {
        two(top, group, "wc").exits(2, "`a` takes the same messages with another handler");
        two(top, group, "cat").ok();
    }
}

#[test]
fn a_store_that_other_members_cannot_see_must_be_asked_for() {
    for top in [ROCKET, "brokers: {main: {rabbitmq: 'amqp://localhost'}}\n"] {
        check(top, "group: g\n    dedup: {key: keys}").exits(2, "dedup.store: this is missing");
        check(top, "group: g\n    serial_by: keys").exits(2, "serial_by.store: this is missing");
        check(top, "group: g\n    dedup: local\n    serial_by: keys").ok();
    }
}

#[test]
fn no_error_quotes_a_secret_that_stands_in_the_wrong_place() {
    const URL: &str = "'mysql://app:hush@db/shop'";
    let broker = |settings: &str| format!("brokers:\n  main: {{rocketmq: 'a:1', {settings}}}\n");
    let consumer = |settings: &str| format!("consumers:\n  a: {{topic: t, {settings}}}\n");
    let mut files = vec![
        broker(&format!("outbox: {URL}")),
        broker("secret_key:hush"),
        broker("secret_key：hush"),
        broker("secret_key=hush: 1"),
        broker("secret_key:hush, secret_key:hush"),
        broker("tls: {cert: mqrun.yaml, key: '-----BEGIN PRIVATE KEY----- x/hush'}"),
        format!("brokers:\n  {URL}: {{sql: {URL}}}\n"),
        format!("brokers: {{{URL}}}\n"),
        consumer("handler: {exec: cat, env: {PASSWORD:hush}}"),
        consumer("handler: {exec: ['mysql -phush']}, needs: [x]"),
        consumer("handler: {http: 'http://a', headers: {Authorization:hush}}"),
        consumer("handler: {http: 'http://a', headers: {'Authorization: hush': x}}"),
        consumer(&format!("handler: {{forward: {{broker: {URL}}}}}")),
        broker("") + &consumer(&format!("group: g, handler: {{listener: {URL}}}")),
    ];
    for key in [
        "broker",
        "group",
        "needs",
        "dedup",
        "serial_by",
        "order_by",
        "timeout",
        "rate",
        "start_from",
        "tags",
    ] {
        files.push(consumer(&format!("handler: {{exec: cat}}, {key}: {URL}")));
    }
    for file in files {
        for command in ["check", "run"] {
            let text = Site::new(&file).mqrun(&[command]).exits(2, "");
            assert!(!text.contains("hush"), "{file}\n{text}");
        }
    }
}

#[test]
fn json_over_several_lines_is_not_sent_as_several_messages() {
    let site = Site::local().worker("");
    for json in ["[\n  {\n    \"a\": 1\n  },\n  {\"a\": 2}\n]\n", "\u{feff}{\"a\": 1,\r\n \"b\": 2}"] {
        site.send_input(json, &[]).exits(2, "0 sent; stopped at line 1: it begins JSON that does not end");
    }
    assert!(!site.send_input("a\0b", &[]).exits(2, "NUL").contains("not UTF-8"));
    site.send_input("[INFO] one\n{\"a\": 1}\n[1, 2]\n", &[]).exits(0, "sent 3 messages");
    assert_eq!(site.sqlite(".mqrun/local.db", "SELECT count(*) FROM mqrun_messages"), "3");
}
