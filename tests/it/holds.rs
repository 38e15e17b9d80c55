//! `grace` is for a stop. A hold or a reload waits for a handler's `timeout`.

use crate::support::*;

const TOP: &str = "grace: 100ms\nresources: {db: {ready: {exec: test ! -e down, interval: 50ms}}}";

fn with_a_running_handler(settings: &str) -> (Site, Process) {
    let site = Site::local().with(TOP, &format!("{}, {settings}", Site::WORKER));
    site.send("gate", &[]);
    let app = site.start();
    site.begun(1);
    (site, app)
}

#[test]
fn a_hold_or_a_reload_lets_a_handler_outlast_the_grace_period() {
    let causes: [fn(&Site, &Process); 3] = [
        |_, app| app.signal(SIGTTOU),
        |site, _| site.write("down", ""),
        |site, app| {
            site.configure(TOP, &format!("{}, ordered: true", Site::WORKER));
            app.signal(SIGHUP);
        },
    ];
    for cause in causes {
        let (site, mut app) = with_a_running_handler("");
        cause(&site, &app);
        app.logs("draining: 1 running");
        sleep_ms(1200);
        site.write("gate", "");
        app.logs("drained in").stop();
        site.assert_exactly_once(1);
    }
}

#[test]
fn a_stop_during_a_hold_has_only_the_grace_period() {
    let (site, mut app) = with_a_running_handler("");
    app.signal(SIGTTOU);
    app.logs("draining: 1 running");
    assert_eq!(app.end(SIGUSR2), 3);
    assert_eq!(site.ledger().tally(1).cut_off, 1);
}

#[test]
fn a_hold_ends_with_the_handlers_timeout() {
    let (site, mut app) = with_a_running_handler("timeout: 2s");
    site.mqrun(&["pause"]).ok();
    app.logs("timed out after 2s").stop();
}

#[test]
fn a_resource_that_has_died_is_restarted_for_a_handler_that_waits_for_it() {
    let top =
        "grace: 100ms\nresources: {db: {command: 'test ! -e ran || touch gate; touch ran; exec sleep 1000'}}";
    let site = Site::local().with(top, Site::WORKER);
    site.send("gate", &[]);
    let mut app = site.start();
    site.begun(1);
    signal(site.status()["resources"][0]["pid"].as_u64().unwrap() as u32, SIGKILL);
    site.done(1);
    app.stop();
    site.assert_exactly_once(1);
}

#[test]
fn a_clean_stop_after_a_pause_that_overran_sends_no_alert() {
    let site = Site::local();
    let (_hooks, url) = site.stand_in("webhooks.py");
    let down = format!("far: {{rabbitmq: 'amqp://127.0.0.1:{}'}}", free_port());
    let top = format!("grace: 100ms\nbrokers: {{{down}}}\nalerts: [{}]", alert("slack", &url, "on: forced"));
    site.configure(&top, &format!("broker: local, timeout: 1s, {}", Site::WORKER));
    site.send("a", &["--broker", "local"]);
    let mut app = site.start_with(&[("SEND", r#"{"topic": "next", "broker": "far"}"#)]);
    site.done(1);
    site.mqrun(&["pause"]).exits(3, "1 still running");
    app.stop();
    assert_eq!(site.alerts().len(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pool_stays_open_under_a_blocked_handler_that_a_reload_has_parted_from_it() {
    let file =
        |needs: &str| format!("grace: 100ms\nconsumers: {{orders: {{topic: orders, needs: [{needs}]}}}}");
    let site = Site::new(&file("pool"));
    site.send("a", &[]);
    let mut app = mqrun::Supervisor::from_file(site.path("mqrun.yaml")).unwrap();
    let (begun, closed, end) = (site.path("begun"), site.path("closed"), site.path("end"));
    app.resource("pool", async || std::io::Result::Ok(()), async move |()| std::fs::write(closed, ""));
    app.handler("orders", (), move |(), _| {
        std::fs::write(&begun, "").unwrap();
        until("the test to end", || end.exists() || !begun.exists());
        std::future::ready(Ok(()))
    });
    let handle = app.handle();
    let running = tokio::spawn(app.run_until(std::future::pending()));
    until("the handler", || site.path("begun").exists());
    site.write("mqrun.yaml", file(""));
    handle.reload().await.unwrap();
    handle.stop();
    assert_eq!(running.await.unwrap().unwrap_err().exit_code(), 3);
    assert!(!site.path("closed").exists());
    site.write("end", "");
}
