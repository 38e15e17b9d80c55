//! Trace context, and spans as a collector gets them.

use serde_json::{Value, json};

use crate::support::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PRODUCER: &str = "00f067aa0ba902b7";

fn send_traced(site: &Site, body: &str, trace: &str) {
    let parent = format!("traceparent=00-{trace}-{PRODUCER}-01");
    site.send(
        body,
        &["--property", &parent, "--property", "tracestate=shop=1", "--tag", "paid", "--key", "o-1"],
    );
}

fn collector(site: &Site) -> (Process, String) {
    let port = free_port().to_string();
    let mut command = site.command(installed("python/venv/bin/python"));
    let mut collector = Process::spawn(command.args([&format!("{ROOT}/tests/fixtures/collector.py"), &port]));
    collector.logs("listening");
    (collector, format!("http://127.0.0.1:{port}"))
}

/// A worker, whose follow-up is forwarded to an `http` handler. The service writes to its own site.
fn chain() -> (Site, Site, Process, String) {
    let (cluster, service) = (Cluster::shared(Version::V5), Site::local());
    let (process, url) = service.stand_in("service.py");
    let site = Site::on(&cluster, 1).worker("retry: {backoff: 1s}");
    let [invoices, mails] = [(); 2].map(|()| Site::on(&cluster, 1).topic);
    site.add_consumer("invoices", &invoices, &format!("handler: {{forward: {{topic: {mails}}}}}"));
    site.add_consumer("mails", &mails, &format!("handler: {{http: '{url}'}}"));
    (site, service, process, json!({"topic": invoices}).to_string())
}

#[test]
fn one_trace_runs_from_a_producer_through_a_retry_a_follow_up_a_forward_and_http() {
    let (site, service, _process, send) = chain();
    let (_collector, endpoint) = collector(&site);
    send_traced(&site, "fail:1", TRACE);
    let env =
        [("SEND", &*send), ("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint), ("OTEL_BSP_SCHEDULE_DELAY", "100")];
    let mut app = site.start_with(&env);
    until("four spans", || site.json_lines("spans").len() == 4);
    let spans = site.json_lines("spans");
    let child_of = |span: &Value| spans.iter().find(|child| child["parent"] == span["span"]).unwrap();
    let attempt =
        |number: u64| spans.iter().find(|span| span["parent"] == PRODUCER && span["mqrun.attempt"] == number);
    let (failed, retried) = (attempt(1).unwrap(), attempt(2).unwrap());
    assert!(spans.iter().all(|span| span["trace"] == TRACE && span["state"] == "shop=1"));
    assert_eq!((&failed["error"], &failed["error.type"]), (&json!("told to fail"), &json!("retry")));
    for (name, value) in [
        ("name", json!(format!("process {}", site.topic))),
        ("kind", json!("SPAN_KIND_CONSUMER")),
        ("error", json!("")),
        ("service.name", json!("mqrun")),
        ("messaging.system", json!("rocketmq")),
        ("messaging.operation.type", json!("process")),
        ("messaging.consumer.group.name", json!(site.topic)),
        ("messaging.message.id", site.seen()[0]["id"].clone()),
        ("messaging.rocketmq.message.keys", json!(["o-1"])),
    ] {
        assert_eq!(retried[name], value, "{name}");
    }
    let header = |span: &Value| format!("00-{TRACE}-{}-01", span["span"].as_str().unwrap());
    assert_eq!(site.seen()[1]["properties"]["traceparent"], header(retried));
    assert_eq!(service.seen()[0]["headers"]["traceparent"], header(child_of(child_of(retried))));

    send_traced(&site, "malformed", "no-trace");
    until("three more spans", || site.json_lines("spans").len() == 7);
    app.stop();
    let spans = site.json_lines("spans").split_off(4);
    assert_eq!(spans.iter().filter(|span| span["parent"] == "").count(), 1);
    assert!(
        spans
            .iter()
            .all(|span| span["trace"] == spans[0]["trace"] && span["trace"] != TRACE && span["state"] == "")
    );
}

#[test]
fn with_no_collector_a_sound_context_is_passed_on_as_it_is() {
    let (site, service, _process, send) = chain();
    send_traced(&site, "fail:1", TRACE);
    send_traced(&site, "malformed", "no-trace");
    let exec = Site::local()
        .with("", "concurrency: 1, handler: {exec: 'echo \"[$TRACEPARENT $TRACESTATE]\" >> contexts'}");
    send_traced(&exec, "a", TRACE);
    send_traced(&exec, "a", "no-trace");
    let mut apps = [site.start_with(&[("SEND", &send)]), exec.start()];
    until("both of both", || service.seen().len() == 2 && exec.read("contexts").lines().count() == 2);
    apps.iter_mut().for_each(Process::stop);
    let parent = format!("00-{TRACE}-{PRODUCER}-01");
    let context_of = |name: &str| {
        let seen = service.seen().into_iter().find(|seen| seen["name"] == name).unwrap();
        json!([seen["headers"]["traceparent"], seen["headers"]["tracestate"]])
    };
    assert_eq!(["fail:1", "malformed"].map(context_of), [json!([parent, "shop=1"]), json!([null, null])]);
    assert_eq!(exec.read("contexts"), format!("[{parent} shop=1]\n[ ]\n"));
}

#[test]
fn a_collector_that_is_down_or_slow_holds_up_no_message_and_no_stop() {
    let site = Site::local().worker("concurrency: 16");
    let (mut collector, endpoint) = collector(&site);
    site.write("slow", "");
    // More than the SDK's queue holds.
    site.send_numbers(0..3000);
    let start = |endpoint: &str| {
        let patience = ("OTEL_EXPORTER_OTLP_TIMEOUT", "600000");
        site.start_with(&[
            ("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint),
            ("OTEL_BSP_SCHEDULE_DELAY", "100"),
            patience,
        ])
    };
    let mut app = start(&endpoint);
    collector.logs("stalling");
    site.done(3000);
    app.stop();
    app.logs("the last spans were not exported");

    drop(collector);
    site.send("a", &[]);
    let mut app = start(&endpoint.replace("//", "//user:open-sesame@"));
    site.status_shows("exporting traces");
    app.stop();
    site.assert_exactly_once(3001);
    assert!(!app.log().contains("open-sesame"));
}

#[test]
fn spans_reach_a_collector_with_its_own_authority_that_wants_a_certificate() {
    let site = Site::with_certificates().worker("");
    let (_collector, endpoint) = collector(&site);
    send_traced(&site, "a", TRACE);
    let mut app = site.start_with(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint.replace("http:", "https:")),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "ca.pem"),
        ("OTEL_EXPORTER_OTLP_TRACES_CLIENT_CERTIFICATE", "client.pem"),
        ("OTEL_EXPORTER_OTLP_CLIENT_KEY", "client.key"),
        ("OTEL_BSP_SCHEDULE_DELAY", "100"),
    ]);
    until("the span", || site.json_lines("spans").len() == 1);
    app.stop();
}
