//! RabbitMQ's clients.

use super::*;

fn site_on(kind: Kind, queue_type: &str) -> Site {
    let site = Site::at_rabbit(&Place::new(kind), queue_type);
    // That declares the queue.
    site.mqrun(&["check", "--connect"]).ok();
    site
}

fn rolls(kind: Kind, client: Client, work_ms: u64, times: usize) {
    let site = site_on(kind, "quorum");
    roll_in_backlog(&site, &App::new(&site, client, ""), &site.place().url, work_ms, times);
    assert_eq!(site.ledger().retries, 0, "marked as redelivered");
}

#[test]
fn spring_rolls_without_a_repeat() {
    rolls(Kind::RabbitMq, Client::AmqpSpring, 200, 1);
}

#[test]
fn pika_rolls_without_a_repeat_on_rabbitmq_4() {
    rolls(Kind::RabbitMq4, Client::Pika, 5, 4);
}

#[test]
fn amqplib_rolls_without_a_repeat() {
    rolls(Kind::RabbitMq, Client::Amqplib, 200, 1);
}

#[test]
fn a_message_that_waits_in_the_client_has_its_own_grace_period() {
    stop_during_a_trial(&site_on(Kind::RabbitMq, "classic"), Client::Pika, 1);
}

#[test]
fn handlers_that_block_nodes_event_loop_are_not_cut_off_without_a_prefetch() {
    let site = site_on(Kind::RabbitMq, "classic");
    site.send(&(0..600).map(|number| format!("block:100:{number} ")).collect::<String>(), &[]);
    let resource = App::new(&site, Client::Amqplib, "").env("PREFETCH", "0").resource("gateway: main");
    site.configure(&format!("grace: 10s\n{resource}"), Site::LISTENER);
    let mut instance = site.start_listening();
    site.begun(30);
    instance.stop();
    let ledger = site.ledger();
    assert_eq!(ledger.begins.len(), ledger.ends.len());
}

fn a_single_active_consumer_never_overlaps(kind: Kind) {
    for (queue_type, options) in [("quorum", "single"), ("classic", ""), ("classic", "single")] {
        let mut site = Site::at_rabbit(&Place::new(kind), queue_type);
        let arguments = format!(r#"{{"x-queue-type": "{queue_type}", "x-single-active-consumer": true}}"#);
        site.place().pika(&["declare", &site.topic, &arguments]);
        site.broker = Some(format!("rabbitmq: '{}'", site.place().url));
        let site = site.worker("");
        let app = App::new(&site, Client::Pika, options).env("QUEUE_TYPE", queue_type);
        roll_in_backlog(&site, &app, &site.place().url, 150, 2);
        let ledger = site.ledger();
        assert!(
            ledger.ends.iter().zip(&ledger.begins[1..]).all(|(end, next)| end.0 != next.0 && end.1 <= next.1)
        );
        assert_eq!((ledger.out_of_order(), ledger.retries), (0, 0), "{queue_type}");
    }
}

#[test]
fn a_single_active_consumer_never_overlaps_on_rabbitmq_3() {
    a_single_active_consumer_never_overlaps(Kind::RabbitMq);
}

#[test]
fn a_single_active_consumer_never_overlaps_on_rabbitmq_4() {
    a_single_active_consumer_never_overlaps(Kind::RabbitMq4);
}

#[test]
fn a_pause_hands_a_single_active_consumers_backlog_to_the_next() {
    let site = Site::at_rabbit(&Place::new(Kind::RabbitMq), "classic");
    let app = App::new(&site, Client::Pika, "single").env("QUEUE_TYPE", "classic").env("WORK_MS", "200");
    let _instances = ["first", "second"].map(|folder| app.deploy(&site, folder, &site.place().url, &[]));
    for number in 0..20 {
        site.place().publish(&site.topic, &format!("n-{number}"), Default::default());
    }
    site.done(6);
    for folder in ["first", "second", "first"] {
        site.mqrun_in(folder, &["pause"]).ok();
        let before = site.ledger().counts.len();
        site.done((before + 2).min(20));
        site.mqrun_in(folder, &["resume"]).ok();
    }
}

#[test]
fn with_only_a_host_the_programs_login_serves_the_groups_pause_and_status() {
    let site = site_on(Kind::RabbitMq, "classic");
    let url = site.place().url.clone();
    let bare = url.replace(&format!("app:{PASSWORD}@"), "");
    let mut instance =
        App::new(&site, Client::Pika, "three").deploy(&site, "pod", &bare, &[("AMQP_URL", &url)]);
    site.send("a", &[]);
    site.done(1);
    until("all its consumers to be known", || {
        site.mqrun_in("pod", &["status", "--group"]).ok().contains("has 1 member\n")
    });
    site.mqrun_in("pod", &["pause", "--group"]).ok();
    site.send("b c", &[]);
    assert_eq!(site.place().depth(&site.topic), Some(2));
    assert!(site.mqrun_in("pod", &["status", "--all"]).ok().contains("(group)"));
    site.mqrun_in("elsewhere", &["resume", &site.topic, "--group", "--rabbitmq", &url]).ok();
    site.done(3);
    let status = site.mqrun_in("pod", &["status", "--json"]).ok();
    instance.stop();
    site.assert_exactly_once(3);
    assert!(!(instance.log() + &status).contains(PASSWORD));
}

#[test]
fn a_rate_a_breaker_nacos_and_the_metrics_work_for_a_queue_of_any_name() {
    let (place, nacos, port) = (Place::new(Kind::RabbitMq), Nacos::new(&[]), free_port());
    let mut site = Site::at_rabbit(&place, "classic");
    site.topic += "/订单 \"a\"";
    place.pika(&["declare", &site.topic, "{}"]);
    let resource = App::new(&site, Client::Pika, "").resource("gateway: main");
    let file = |entry: &str| {
        format!(
            "brokers: {{main: {{rabbitmq: '{}'}}}}\n{resource}\nmetrics: {{listen: '127.0.0.1:{port}'}}\n{entry}\n\
             nacos: {{server: '{}', service: shop, ip: 127.0.0.1, port: 1, register: true}}",
            place.url, nacos.address
        )
    };
    site.write("mqrun.yaml", file(""));
    let mut instance = site.start_listening();
    site.send("a dead fail:1", &[]);
    let metrics = || http("GET", &format!("http://127.0.0.1:{port}/metrics")).1;
    let label = format!("consumer=\"{}\"", site.topic.replace('"', "\\\""));
    until("the counts", || {
        let status = &site.status()["consumers"][0];
        ["acked", "retried", "dead"].map(|count| status[count].as_u64()) == [2, 1, 1].map(Some)
    });
    assert!(metrics().contains(&label), "{}", metrics());

    nacos.set_online(1, false);
    instance.logs("is offline in Nacos").logs("committed its work and left the group");
    site.send_numbers(0..30);
    let settings = "rate: 20/s, breaker: {failures: 2, cooldown: 1s}";
    site.write(
        "mqrun.yaml",
        file(&format!("consumers: {{orders: {{queue: '{}', {}, {settings}}}}}", site.topic, Site::LISTENER)),
    );
    site.mqrun(&["reload"]).ok();
    assert_eq!(place.depth(&site.topic), Some(30));
    nacos.set_online(1, true);
    site.done(32);
    let begins = site.ledger().begins.clone();
    assert!(begins[33].1 - begins[4].1 > 1200, "faster than its rate");
    site.send("dead dead", &[]);
    instance.logs("2 failures in a row");
    instance.stop();
}

#[test]
fn check_refuses_what_a_proxy_cannot_give() {
    let site = Site::on_rabbit("classic");
    let app = App::new(&site, Client::Pika, "");
    for setting in ["ordered: true", "order_by: keys", "dedup: local", "retry: 3", "batch: 10", "prefetch: 5"]
    {
        site.supervise(&app, setting);
        site.mqrun(&["check"]).exits(2, "gets its messages from the broker itself, so mqrun cannot");
    }
    site.supervise(&app, "rate: 5/s, concurrency: 3, timeout: 1m");
    site.mqrun(&["check"]).ok();
    let both = ["run", "--rabbitmq", &site.place().url, "--rocketmq", "127.0.0.1:1", "--", "true"];
    site.mqrun_in("pod", &both).exits(2, "give only that one's flag");
    let wrong = site.mqrun_in("pod", &["run", "--rabbitmq", "http://app:secret@host", "--", "true"]);
    assert!(!wrong.exits(2, "expected a URL that starts with amqp://").contains("secret"));
}

#[test]
fn what_cannot_be_supervised_passes_through_and_is_named() {
    let site = site_on(Kind::RabbitMq, "classic").listener(Client::Pika, "others", "");
    let mut instance = site.start_listening();
    site.mqrun(&["pause"]).ok();
    for queue in ["", ".temporary", ".unacked"] {
        site.mqrun(&["send", &format!("{}{queue}", site.topic), &format!("to{queue}")]).ok();
    }
    site.done(2);
    assert_eq!(times_begun(&site, "to"), 0);
    assert_in_order(
        &site.mqrun(&["status", "--all"]).ok(),
        &[".temporary: it is a temporary", ".unacked: its consumer does not ack"],
    );
    instance.stop();
}

#[test]
fn a_stop_that_outlasts_its_grace_says_so_and_the_message_runs_again() {
    let site = site_on(Kind::RabbitMq, "classic");
    site.configure(
        &format!("grace: 1s\n{}", App::new(&site, Client::Amqplib, "").resource("")),
        Site::LISTENER,
    );
    let mut instance = site.start_listening();
    site.send("gate:1", &[]);
    site.status_shows("slowest: ");
    assert_eq!(instance.end(SIGTERM), 3);
    instance.logs("1 still running, which will run again");
    until("the message to be back", || site.place().depth(&site.topic) == Some(1));
}

#[test]
fn garbage_or_another_user_closes_only_its_own_connection() {
    let (site, gateway) = site_on(Kind::RabbitMq, "classic").with_gateway();
    let site = site.listener(Client::Amqplib, "", "");
    let mut instance = site.start_listening();
    site.send("gate:1", &[]);
    site.begun(1);
    send_garbage(&gateway, b"GET / HTTP/1.1\r\n\r\n");
    send_garbage(&gateway, b"AMQP\0\0\x09\x01\x01\0\0\x7f\xff\xff\xff");
    site.status_shows("the limit is 131072");
    let connect = |login: &str| {
        let script = "import pika, sys; pika.BlockingConnection(pika.URLParameters(sys.argv[1])).close()";
        python_as_another_user(script, &format!("amqp://{login}@{gateway}/"))
    };
    assert_ne!(connect("guest:guest").code, 0);
    site.status_shows("it comes from another user");
    connect(&format!("app:{PASSWORD}")).ok();
    site.write("gate:1", "");
    site.done(1);
    instance.stop();
    site.assert_exactly_once(1);
}

#[test]
fn a_program_that_goes_round_the_gateway_is_told_so() {
    let site = site_on(Kind::RabbitMq, "classic");
    let app = App::new(&site, Client::Pika, "").env("AMQP_URL", &site.place().url);
    let mut instance = app.spawn_in(&site, "pod", &site.place().url, &[]);
    instance.logs("by itself, so what it consumes there is not supervised");
    site.mqrun_in("pod", &["ready"]).exits(1, "AMQP_URL");
    instance.stop();
}

#[test]
fn kills_lose_nothing_and_the_client_recovers_by_itself() {
    listener_under_kills(Client::AmqpSpring, 3);
}
