//! Alerts and metrics.

use serde_json::{Value, json};

use crate::support::*;

const SERVICES: [&str; 5] = ["dingtalk", "feishu", "wecom", "slack", "webhook"];

#[test]
fn a_trial_reaches_every_service_and_a_refusal_is_named() {
    let site = Site::local();
    let (_hooks, url) = site.stand_in("webhooks.py");
    let all = format!("alerts: [{}]", SERVICES.map(|service| alert(service, &url, "title: 告警")).join(", "));
    site.configure(&all, Site::WORKER);
    site.mqrun(&["check", "--alerts"]).ok();
    assert!(site.alerts().iter().map(|alert| &alert["to"]).eq(SERVICES.iter()));
    assert!(site.alerted("trial").starts_with("告警 on "));

    site.configure(&all.replace("the-secret", "a-wrong-secret"), Site::WORKER);
    let said = site.mqrun(&["check", "--alerts"]).exits(1, "sign not match (errcode 310000); check `secret`");
    assert!(
        said.contains("alerts[1], Feishu")
            && !said.contains("a-wrong-secret")
            && !said.contains("the-right-token")
    );
    site.configure(&all.replace("the-right-token", "a-wrong-token"), Site::WORKER);
    let said = site.mqrun(&["check", "--alerts"]).exits(1, "HTTP 403");
    assert!(said.contains("93000") && said.contains("300005") && !said.contains("a-wrong-token"), "{said}");
}

#[test]
fn ten_thousand_dead_letters_stay_within_dingtalks_limit_and_are_all_counted() {
    let site = Site::local();
    let (_hooks, url) = site.stand_in("webhooks.py");
    site.configure(&format!("alerts: [{}]", alert("dingtalk", &url, "every: 4s")), Site::WORKER);
    let mut app = site.start_with(&[("MQRUN_LOG", "mqrun=info,mqrun::consumer=off")]);
    for _ in 0..50 {
        site.send(&"dead ".repeat(200), &[]);
        sleep_ms(1000);
    }
    until("all to be dead", || site.dead_letters() == 10_000);
    app.stop();
    let count = |alert: &Value| {
        alert["text"].as_str()?.split_once("orders: ")?.1.split_once(" dead")?.0.parse::<u64>().ok()
    };
    let alerts = site.alerts();
    assert_eq!(alerts.iter().filter_map(count).sum::<u64>(), 10_000);
    assert!(
        alerts.windows(21).all(|run| run[20]["at"].as_f64().unwrap() - run[0]["at"].as_f64().unwrap() > 60.0)
    );
    assert!(alerts.len() > 5 && !app.log().contains("ERROR"));
}

#[test]
fn message_text_brings_no_markup_and_bodies_are_left_out() {
    let site = Site::local();
    let (_hooks, url) = site.stand_in("webhooks.py");
    let alerts = [alert("slack", &url, "bodies: true"), alert("wecom", &url, "")];
    site.configure(&format!("alerts: [{}]", alerts.join(", ")), Site::WORKER);
    site.mqrun(&["send", "orders", "dead:<!channel> @all & \u{1b}[2J"]).ok();
    let mut app = site.start();
    until("both alerts", || site.alerts().len() == 2);
    app.stop();
    for alert in site.alerts() {
        let text = alert["text"].as_str().unwrap();
        assert_eq!(text.contains(r"dead:‹!channel› ＠all &amp; \u{1b}[2J"), alert["to"] == "slack", "{text}");
        assert_eq!((text.contains("channel"), text.lines().count()), (alert["to"] == "slack", 2));
    }
    assert!(site.mqrun(&["dead", "list", "orders"]).ok().contains(r"& \u{1b}[2J"));
}

#[test]
fn what_goes_wrong_is_told_and_so_is_its_end() {
    let (mut site, mut rabbit) = (Site::local(), Place::new(Kind::RabbitMq));
    let ((_hooks, url), cable) = (site.stand_in("webhooks.py"), Cable::before(&mut rabbit));
    site.broker = Some(format!("sql: '{}'", "sqlite://queue.db"));
    site.more_brokers =
        format!("far: {{rabbitmq: '{}', outbox: main, declare: {{queues: {{far: classic}}}}}}", rabbit.url);
    let alerts = alert("webhook", &url, "every: 1s, lag: 5, outbox: 0, stalled: 2s");
    site.configure(
        &format!("alerts: [{alerts}]\nresources: {{db: {{ready: {{exec: test -e up, interval: 100ms}}}}}}"),
        Site::WORKER,
    );
    site.write("up", "");
    let mut app = site.start();
    cable.set(Flow::Cut);
    site.remove("up");
    site.alerted("resource db is down");
    site.send_numbers(0..10);
    site.mqrun(&["send", "far", "a", "--broker", "far"]).ok();
    let troubles = [
        "resource db is down",
        "consumer orders has a lag of 10",
        "the outbox of far has 1 rows",
        "consumer orders has been stalled",
    ];
    troubles.iter().for_each(|trouble| drop(site.alerted(trouble)));
    cable.set(Flow::Open);
    site.write("up", "");
    troubles.iter().for_each(|trouble| drop(site.alerted(&format!("cleared: {trouble}"))));
    site.send("gate", &[]);
    site.begun(11);
    assert_eq!(app.end(SIGQUIT), 3);
    let last = &site.alerts().pop().unwrap()["body"]["alerts"][0];
    assert_eq!(json!([last["on"], last["cleared"]]), json!(["forced", false]));
}

#[test]
fn a_webhook_that_hangs_holds_up_neither_consuming_nor_the_exit() {
    let site = Site::local();
    let (_hooks, url) = site.stand_in("webhooks.py");
    site.configure(&format!("alerts: [{}]", alert("slack", &url, "on: dead")), Site::WORKER);
    site.write("hang", "");
    site.send("dead", &[]);
    let mut app = site.start();
    app.logs("alerting Slack");
    site.send_numbers(0..100);
    site.done(100);
    app.stop();
    app.logs("no answer in time for the last alert");
    assert!(!app.log().contains("the-right-token"));
}

#[test]
fn metrics_rules_and_the_dashboard_pass_promtool() {
    let (mut site, address) =
        (Site::on(&Cluster::shared(Version::V5), 2), format!("127.0.0.1:{}", free_port()));
    site = site.with_broker("outbox: local");
    let top = format!("metrics: {{listen: '{address}'}}\nresources: {{db: {{start: 'true'}}}}");
    site.configure(&top, &format!("dedup: {{key: keys, store: local}}, {}", Site::WORKER));
    site.send("a a", &["--key", "a-secret-key"]);
    site.send("dead", &[]);
    let (mut app, get) = (site.start(), |path: &str| http("GET", &format!("http://{address}/{path}")));
    let shows = |line: &str| until(line, || get("metrics").1.contains(line));
    shows(r#"mqrun_outcomes_total{consumer="orders",outcome="dead"} 1"#);
    shows(r#"mqrun_dedup_hits_total{consumer="orders"} 1"#);
    shows(r#"mqrun_handler_seconds_count{consumer="orders"} 2"#);
    assert_eq!(
        [get("healthz").0, get("readyz").0, http("POST", &format!("http://{address}/metrics")).0],
        [200, 200, 405]
    );
    site.mqrun(&["run", "--state-dir", "other"]).exits(1, "metrics.listen: cannot listen");
    site.mqrun(&["pause"]).ok();
    site.send("gate", &[]);
    shows(r#"mqrun_lag{consumer="orders"} 1"#);
    shows(r#"mqrun_held{consumer="orders",cause="operator"} 1"#);
    assert_eq!([get("healthz").0, get("readyz").0], [200, 503]);
    let metrics = get("metrics").1;
    assert!(!metrics.contains("a-secret-key"));
    site.mqrun(&["resume"]).ok();
    site.begun(3);
    app.signal(SIGUSR2);
    app.logs("draining: MQ_RUN=0");
    assert_eq!([get("healthz").0, get("readyz").0], [200, 503]);

    let shipped = |name: &str| std::fs::read_to_string(format!("{ROOT}/monitoring/{name}")).unwrap();
    let dashboard: Value =
        serde_json::from_str(&shipped("grafana.json").replace("$__rate_interval", "1m")).unwrap();
    let queries =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<Value> = queries
        .enumerate()
        .map(|(at, query)| json!({"record": format!("r{at}"), "expr": query["expr"]}))
        .collect();
    site.write("queries.json", json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string());
    site.write("metrics", &metrics);
    let check = format!(
        "promtool check metrics < metrics && promtool check rules queries.json {ROOT}/monitoring/alerts.yaml"
    );
    Output::of(site.command("sh").args(["-c", &check])).ok();
    for name in regex::Regex::new(r"mqrun_\w+")
        .unwrap()
        .find_iter(&(shipped("grafana.json") + &shipped("alerts.yaml")))
    {
        assert!(metrics.contains(&format!("\n{}", name.as_str())), "there is no metric {}", name.as_str());
    }
}

#[test]
fn a_text_that_is_refused_blocks_no_later_alert() {
    let site = Site::local();
    let (_hooks, url) = site.stand_in("webhooks.py");
    site.configure(&format!("alerts: [{}]", alert("dingtalk", &url, "every: 4s")), Site::WORKER);
    site.write("censor", "");
    site.send("dead", &[]);
    let mut app = site.start();
    site.alerted("orders (dead, 1 messages): this service refused the details");
    app.logs("refused this alert: consumer orders: 1 dead");
    app.end(SIGQUIT);
    site.alerted("stopped by force");
}

#[test]
fn it_is_not_ready_while_its_topic_is_missing() {
    let (cluster, rabbit) = (Cluster::shared(Version::V5), Place::new(Kind::RabbitMq));
    for is_rabbit in [false, true] {
        let (mut site, address) = (Site::before_topic(&cluster), format!("127.0.0.1:{}", free_port()));
        if is_rabbit {
            site.broker = Some(format!("rabbitmq: '{}'", rabbit.url));
        }
        site.configure(&format!("metrics: '{address}'"), Site::WORKER);
        let (mut app, ready) = (site.start(), || http("GET", &format!("http://{address}/readyz")));
        app.logs("trying again");
        assert_eq!(ready(), (503, format!("consumer orders has not found {}\n", site.topic)));
        if is_rabbit {
            rabbit.pika(&["declare", &site.topic, "{}"])
        } else {
            cluster.set_topic(&site.topic, 1)
        }
        until("it to be ready", || ready().0 == 200);
    }
}
