//! The examples and the shipped files, run as their comments say.

use std::process::Command;

use crate::support::*;

pub fn order(number: usize) -> String {
    format!(r#"{{"order":"o-{number}","item":"茶","count":2}}"#)
}

/// The orders that a log says were booked.
pub fn booked(log: &str) -> Vec<usize> {
    let number = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    log.split("booked o-").skip(1).filter_map(number).collect()
}

#[track_caller]
pub fn assert_each_once(log: &str, sent: usize) {
    let mut booked = booked(log);
    booked.sort_unstable();
    assert!(booked.iter().copied().eq(0..sent), "{} bookings of {sent} orders", booked.len());
}

/// Runs an example's file, with all that it writes in the site.
fn run(site: &Site, file: &str, name: &str) -> Command {
    let mut command = site.command(program());
    command.args(["run", "-c", &format!("{ROOT}/examples/{file}"), "--state-dir", name]);
    command
        .env("STOCK_DB", site.path(&format!("{name}.db")))
        .env("TOPIC", &site.topic)
        .env("GROUP", &site.topic);
    command.env("NAMESRV", Cluster::shared(Version::V5).name_server).env("PORT", free_port().to_string());
    command.env(
        "JAVA_TOOL_OPTIONS",
        "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Dcom.rocketmq.remoting.client.connect.timeout=15000",
    );
    command
}

fn books_orders(site: &Site, command: &mut Command) {
    site.send(&(0..50).map(|number| order(number) + " ").collect::<String>(), &[]);
    site.send("not-an-order", &[]);
    let mut app = Process::spawn(command);
    app.logs_times("booked o-", 50).logs("dead: ").stop();
    assert_each_once(&app.log(), 50);
}

#[test]
fn the_workers_book_orders() {
    for language in ["python", "node", "java"] {
        let site = Site::local().worker("");
        books_orders(&site, &mut run(&site, &format!("{language}/mqrun.yaml"), ".mqrun"));
        assert_eq!(site.dead_letters(), 1, "{language}");
    }
}

#[test]
fn the_python_worker_books_orders_from_rocketmq() {
    // The file names its topic and group, so it gets a broker of its own.
    let cluster = Cluster::own(Version::V5, &[]);
    let mut site = Site::before_topic(&cluster);
    site.topic = "orders".into();
    let site = site.worker("");
    site.until_it_can_send();
    let mut command = run(&site, "python/rocketmq.yaml", "stock");
    let path = format!("{}:{}", installed("python/venv/bin"), std::env::var("PATH").unwrap());
    books_orders(&site, command.env("NAMESRV", &cluster.name_server).env("PATH", path));
    assert_eq!(site.sqlite("stock.db", "SELECT sum(count) FROM bookings WHERE item = '茶'"), "100");
}

#[test]
fn the_axum_service_consumes_and_can_be_paused_over_http() {
    let (site, port) = (Site::local(), free_port().to_string());
    let mut service = Process::spawn(site.command(example("service")).env("PORT", &port));
    service.logs("listening");
    let ask = |path: &str, body: Option<&str>| {
        let script = "import sys, urllib.request as web\nprint(web.urlopen(sys.argv[1], *map(str.encode, sys.argv[2:])).read())";
        let mut command = site.command("python3");
        Output::of(command.args(["-c", script, &format!("http://127.0.0.1:{port}/{path}")]).args(body)).ok()
    };
    ask("orders", Some("tea"));
    service.logs("booked tea from orders at Some(1)");
    ask("pause", Some(""));
    service.logs("stock is held (operator): asked for over HTTP");
    ask("orders", Some("tea"));
    assert!(ask("status", None).contains(r#""state":"held""#) && ask("stock", None).contains(r#"{"tea":1}"#));
    ask("resume", Some(""));
    service.logs("stock runs again").logs_times("booked tea", 2);
    assert_eq!(service.end(SIGTERM), 0);
}

#[test]
fn the_rust_consumer_books_orders() {
    let site = Site::local().worker("");
    let mut command = site.command(example("stock"));
    command.current_dir(ROOT).env("MQRUN_STATE_DIR", site.path(".mqrun"));
    books_orders(
        &site,
        command.env("DATABASE_URL", format!("sqlite://{}?mode=rwc", site.path("stock.db").display())),
    );
    assert_eq!(site.sqlite("stock.db", "SELECT sum(count) FROM bookings"), "100");
}

fn spring(site: &Site, kind: &str, name: &str) -> Process {
    let mut app = Process::spawn(&mut run(site, &format!("spring-{kind}/mqrun.yaml"), name));
    app.logs("running: MQ_RUN=1");
    app
}

#[test]
fn spring_behind_http_rolls_without_a_repeat() {
    let site = Site::on(&Cluster::shared(Version::V5), 8);
    let (mut old, mut log) = (spring(&site, "http", "0"), String::new());
    let load = Load::with_bodies(&site, 50, order);
    for roll in 1..=2 {
        let mut new = spring(&site, "http", &roll.to_string());
        new.logs("booked o-");
        old.stop();
        assert_in_order(
            &old.log(),
            &["committed its work and left the group", "HikariPool-1 - Shutdown completed"],
        );
        log += &std::mem::replace(&mut old, new).log();
    }
    let sent = load.finish();
    until("every order", || booked(&log).len() + booked(&old.log()).len() >= sent);
    old.stop();
    log += &old.log();
    assert_each_once(&log, sent);
    assert_eq!(log.matches(" on attempt 1 ").count(), sent);
    assert!(!log.contains("Exception") && !log.contains("to be retried"));
}

#[test]
fn spring_that_is_dead_for_thirty_seconds_dead_letters_nothing() {
    let site = Site::on(&Cluster::shared(Version::V5), 4);
    // With no retries to spend, any failure that is charged to a message shows as a dead letter.
    let file = std::fs::read_to_string(format!("{ROOT}/examples/spring-http/mqrun.yaml")).unwrap();
    let file = file.replace("concurrency: 16", "concurrency: 16\n    retry: {max: 0}");
    let slow = format!("restart: {{backoff: 30s}}\n    cwd: {ROOT}/examples/spring-http\n    start_timeout");
    site.write("spring.yaml", file.replace("start_timeout", &slow));
    let mut command = site.command(program());
    command.envs(run(&site, "", "stock").get_envs().filter_map(|(name, value)| Some((name, value?))));
    let mut app = Process::spawn(command.args(["run", "-c", "spring.yaml"]));
    let load = Load::with_bodies(&site, 50, order);
    app.logs_times("booked o-", 200);
    let status = site.mqrun(&["status", "--json", "-c", "spring.yaml"]).ok();
    let status: serde_json::Value = serde_json::from_str(&status).unwrap();
    signal(status["resources"][0]["pid"].as_u64().unwrap() as u32, SIGKILL);
    let killed = now_ms();
    app.logs("holding").logs("lifted the hold on what needs app");
    assert!(now_ms() >= killed + 30_000);
    let sent = load.finish();
    until("every order", || {
        booked(&app.log()).into_iter().collect::<std::collections::BTreeSet<_>>().len() == sent
    });
    app.stop();
    assert_eq!(site.dead_letters(), 0);
}

#[test]
fn spring_with_its_own_listener_is_drained_before_its_pool_closes() {
    let cluster = Cluster::shared(Version::V5);
    let site = Site::on(&cluster, 4);
    cluster.set_topic("bookings", 4);
    let (mut app, load) = (spring(&site, "listener", ".mqrun"), Load::with_bodies(&site, 50, order));
    app.logs_times("booked o-", 50).stop();
    let (sent, log) = (load.finish(), app.log());
    assert_in_order(
        log.rsplit_once("booked o-").unwrap().1,
        &["committed its work and left the group", "HikariPool-1 - Shutdown completed"],
    );
    assert!(!log.contains("Exception"));

    let (mut sidecar, mut jar) = beside_a_sidecar(&site, &cluster);
    until("every order", || booked(&log).len() + booked(&jar.log()).len() >= sent);
    assert!(!site.path("drained").exists());
    sidecar.end(SIGTERM);
    assert!(site.path("drained").exists());
    jar.end(SIGTERM);
    assert_each_once(&(log + &jar.log()), sent);
}

/// Starts mqrun and the jar as two processes, of which the second stops once the file `drained` is there.
fn beside_a_sidecar(site: &Site, cluster: &Cluster) -> (Process, Process) {
    let port = free_port();
    site.write(
        "mqrun.yaml",
        format!(
            "brokers: {{main: {{rocketmq: '{}', gateway: '127.0.0.1:{port}'}}}}\n\
             resources: {{app: {{start: rm -f drained, gateway: main, stop: touch drained}}}}",
            cluster.name_server
        ),
    );
    let command = |program: &std::path::Path| {
        let mut command = site.command(program);
        command.envs(run(site, "", "").get_envs().filter_map(|(name, value)| Some((name, value?))));
        command
    };
    let mut jar = command("java".as_ref());
    jar.args(["-Duser.home=.", "-jar", &format!("{ROOT}/examples/spring-listener/target/stock.jar")]);
    let jar = Process::spawn(jar.env("ROCKETMQ_NAMESERVER", format!("127.0.0.1:{port}")));
    let mut sidecar = Process::spawn(command(program()).arg("run"));
    sidecar.logs("running: MQ_RUN=1");
    (sidecar, jar)
}

#[test]
fn the_shipped_files_pass_check() {
    let files: Vec<_> =
        std::fs::read_dir(format!("{ROOT}/config")).unwrap().map(|file| file.unwrap().path()).collect();
    assert!(!files.is_empty());
    for file in files {
        Site::local().mqrun(&["check", "-c", file.to_str().unwrap()]).exits(0, "longest stop");
    }
}

#[test]
fn the_manifests_and_the_drop_in_allow_for_the_longest_stop() {
    let check = |seconds: &str| {
        Site::local().mqrun_in(
            "pod",
            &["check", "--budget", &format!("{seconds}s"), "--rocketmq", "ns:9876", "--", "sh"],
        )
    };
    let seconds = regex::Regex::new(r"(?:terminationGracePeriodSeconds: |TimeoutStopSec=)(\d+)").unwrap();
    for file in [
        "examples/container/deployment.yaml",
        "examples/container/init-container.yaml",
        "examples/container/sidecar.yaml",
        "systemd/mqrun.conf",
    ] {
        let text = std::fs::read_to_string(format!("{ROOT}/{file}")).unwrap();
        check(&seconds.captures(&text).unwrap()[1]).ok();
        assert!(
            text.split("mqrun:")
                .skip(1)
                .all(|after| !after.starts_with('0') || after.starts_with(env!("CARGO_PKG_VERSION"))),
            "{file}"
        );
    }
    check("110").exits(1, "over the budget");
}
