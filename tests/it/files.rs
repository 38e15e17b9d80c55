//! Configuration files, input to `send` and state folders, as people really have them.

use crate::support::*;

#[test]
fn a_wrong_file_is_refused_before_anything_starts() {
    let first = "resources:\n  first: {start: touch started}\n";
    let consumer =
        |settings: &str| format!("consumers: {{c: {{topic: t, handler: {{exec: cat}}, {settings}}}}}");
    for (rest, error) in [
        (consumer("concurency: 2"), "consumers.c.concurency: unknown key; did you mean `concurrency`?"),
        (consumer("timeout: 30"), "consumers.c.timeout: a duration needs a unit"),
        (consumer("needs: frist"), "consumers.c.needs: there is no resource `frist`; did you mean `first`?"),
        (consumer("concurrency: 0"), "consumers.c.concurrency: must be from 1"),
        (consumer("tags: 'a, b'"), "consumers.c.tags: expected `*`, or whole tags separated by `||`"),
        (consumer("broker: main"), "consumers.c.broker: there is no broker `main`"),
        (consumer("dedup: {key: 'body:id'}"), "consumers.c.dedup.key: expected `id`, `keys`"),
        (consumer("serial_by: 'regex:('"), "consumers.c.serial_by: the pattern is wrong"),
        (consumer("dedup: shop"), "consumers.c.dedup.store: there is no broker `shop`"),
        ("consumers: {c: {topic: t, handler: {forward: {topic: t}}}}".into(), "back to this consumer"),
        ("brokers: {b: {sql: 'mysql://app:1/2@db/shop'}}".into(), "brokers.b.sql: expected a URL"),
        ("brokers: {b: {rabbitmq: 'amqp://mq', outbox: b}}".into(), "`b` is not an `sql` broker"),
        ("brokers: {b: {rabbitmq: 'amqp://mq', tls: true}}".into(), "brokers.b.tls: this is only for"),
        (consumer("topic: twice"), "duplicate"),
        (
            format!("brokers: {{b: {{rocketmq: '127.0.0.1:1'}}}}\n{}", consumer("")),
            "consumers.c: `group` is required",
        ),
        ("  a: {start: x, needs: b}\n  b: {start: x}".into(), "resources.a.needs: a cycle: a -> b -> a"),
        (
            "  a: {start: [echo, '${NOT_SET}']}".into(),
            "resources.a.start[1]: the variable NOT_SET is not set",
        ),
        ("signals: {stop: [KILL]}".into(), "signals.stop: SIGKILL cannot be caught"),
        ("signals: {stop: [USR3]}".into(), "signals.stop[0]: unknown signal"),
        ("consumers: {c: {topic: t}}".into(), "consumers.c.handler: this is missing"),
        (format!("grace: {}", "[".repeat(100_000)), "nested more than 128 deep"),
        (format!("#{}", " ".repeat(1 << 20)), "limit of 1 MiB"),
        (
            (1..30).fold("x-0: &a0 [x]".into(), |all, n| {
                format!("{all}\nx-{n}: &a{n} [*a{0}, *a{0}, *a{0}]", n - 1)
            }),
            "not valid YAML",
        ),
    ] {
        let site = Site::new(&format!("{first}{rest}\n"));
        site.mqrun(&["check"]).exits(2, error);
        site.mqrun(&["run"]).exits(2, error);
        assert!(!site.path("started").exists() && !site.path(".mqrun").exists(), "{error}");
    }
}

#[test]
fn a_hidden_character_is_named_with_its_line() {
    for (line, cause) in
        [("\tgrace: 1s", "is indented with a tab"), ("grace:\u{a0}1s\nstate_dir: x", "has a no-break space")]
    {
        let site = Site::new(&format!("resources:\n  first: {{start: touch started}}\n{line}\n"));
        site.mqrun(&["check"]).exits(2, &format!("mqrun.yaml:3: it {cause}"));
        site.mqrun(&["run"]).exits(2, &format!("line 3 {cause}"));
        assert!(!site.path("started").exists() && !site.path(".mqrun").exists(), "{cause}");
    }
}

#[test]
fn a_file_means_the_same_however_it_is_saved() {
    let clean = "grace: 7s\nsignals: {stop: [SIGUSR2]}\nresources:\n  a: {start: cat, stop: {timeout: 2s}}\n  b: {start: cat, stop: {timeout: 2s}}\n";
    let check = |text: &str| Site::new(text).mqrun(&["check"]).ok();
    let merged = "grace: ${UNSET:-7s}\nx-base: &base {start: cat, stop: &stop {timeout: 2s}}\nresources:\n  a: *base\n  b: {<<: *base, stop: *stop}\n";
    for text in [
        &format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        &format!("---\n\n# a note\n{}", clean.replace('\n', "  \n\n")),
        &clean.replace("SIGUSR2", "USR2"),
        &clean.replace("SIGUSR2", "sigusr2").replace("grace: 7s", "Grace: 7S"),
        merged,
    ] {
        assert_eq!(check(text), check(clean), "{text}");
    }
    assert_in_order(&check(clean), &["start order:  a -> b", "stop order:   b -> a", "longest stop: 14s"]);
    Site::new(clean)
        .mqrun(&["check", "--budget", "14s", "--json"])
        .exits(0, r#""longest_stop_seconds":14.0"#);
    Site::new(clean).mqrun(&["check", "--budget", "13s"]).exits(1, "over the budget");
}

#[test]
fn a_variable_cannot_change_the_document_and_errors_quote_no_value() {
    let site = Site::new("resources: {a: {start: [sh, -c, 'printf %s \"$0\" > got', '${VALUE}']}}");
    site.start_with(&[("VALUE", "x\ngrace: [${Y}")]).stop();
    assert_eq!(site.read("got"), "x\ngrace: [${Y}");
    site.write("mqrun.yaml", "brokers: {b: {rocketmq: 'a:1', secret_key: [hush], tls: hush}}");
    assert!(!site.mqrun(&["check"]).exits(2, "brokers.b.secret_key").contains("hush"));
}

#[test]
fn lines_to_send_mean_the_same_however_they_are_saved() {
    let site = Site::local().worker("");
    let stored = || site.sqlite(".mqrun/local.db", "SELECT group_concat(hex(body), ' ') FROM mqrun_messages");
    site.send_input("\u{feff}a\r\n\r\n  \n b\nc", &[]).exits(0, "sent 3 messages");
    assert_eq!(stored(), "61 2062 63");
    site.send_input(b"\xff\xfea\0\n\0", &[]).exits(2, "0 sent; stopped at line 1: it is not UTF-8");
    site.send_input(b"d\n\xe9\ne\n", &[]).exits(2, "1 sent; stopped at line 2");
    site.mqrun(&["send", "bad topic", "x"]).exits(2, "a topic has");
    site.mqrun(&["send", "orders", "x", "--key", "a b"]).exits(2, "a key cannot hold a space");
    assert_eq!(stored(), "61 2062 63 64");
}

#[test]
fn a_newer_or_damaged_local_queue_is_refused_and_left_alone() {
    let site = Site::local().worker("");
    site.send("a", &[]);
    site.sqlite(".mqrun/local.db", "UPDATE mqrun_schema SET version = 2");
    site.mqrun(&["run"]).exits(1, "use a newer mqrun");
    site.write(".mqrun/local.db", "not a database, though long enough to look like one");
    site.mqrun(&["send", "orders", "b"]).exits(1, "local.db");
    assert_eq!(site.read(".mqrun/local.db"), "not a database, though long enough to look like one");
}

#[test]
fn text_that_looks_like_a_number_or_a_boolean_stays_as_it_is_written() {
    let site = Site::local().with(
        "x-env: &env {A: True, B: +86, C: 0x1F, D: 0o17, FALSE: -0}",
        "tags: 0x2A, concurrency: 0x2, ordered: True, handler: {exec: [sh, -c, 'echo $0 $A $B $C $D $FALSE > got', +1], env: *env}",
    );
    site.send("a", &["--tag", "0x2A"]);
    let _app = site.start();
    until("the command", || site.read("got").ends_with('\n'));
    assert_eq!(site.read("got"), "+1 True +86 0x1F 0o17 -0\n");
}
