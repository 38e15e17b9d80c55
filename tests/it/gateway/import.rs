//! `mqrun import`, and the way in and out that begins with it.

use crate::support::*;

fn import(site: &Site, name_server: &str, more: &[&str]) -> Output {
    site.mqrun(&[&["import", "--rocketmq", name_server], more].concat())
}

#[test]
fn a_running_group_is_imported_supervised_and_given_back() {
    let cluster = Cluster::shared(Version::V5);
    let site = Site::on(&cluster, 4);
    let options = "orderly,threads=7,tags=paid||sent";
    let app = App::new(&site, Client::Java5, options);
    let mut old = app.start(&site, &cluster.name_server);
    let send = |from: usize| {
        site.send(&(from..from + 20).map(|n| format!("n-{n} ")).collect::<String>(), &["--tag", "paid"])
    };
    send(0);
    site.done(20);

    let command = format!("exec '{}' '{1},{1},{options}'", Client::Java5.words().join("' '"), site.topic);
    let file = import(&site, &cluster.name_server, &[&site.topic, "--command", &command]).ok();
    assert_in_order(
        &file,
        &["gateway: main", &format!("group: \"{}\"", site.topic), "handler: {listener: app}"],
    );
    assert!(
        !["UNKNOWN", "tags:", "concurrency:", "ordered:"].iter().any(|copy| file.contains(copy)),
        "{file}"
    );
    site.write("mqrun.yaml", file);
    site.mqrun(&["check"]).ok();
    let mut instance = site.start_listening();
    old.end(SIGTERM);
    send(20);
    site.done(40);
    instance.stop();

    let _back = app.start(&site, &cluster.name_server);
    send(40);
    site.done(60);
    assert_eq!(
        site.ledger()
            .counts
            .iter()
            .filter(|(body, times)| **times > 1 && body[2..].parse::<u32>().unwrap() >= 20)
            .count(),
        0
    );
}

#[test]
fn a_group_is_found_while_it_runs_and_after_it_has_stopped() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let site = Site::on(&cluster, 1);
        let mut program = App::new(&site, Client::Go, "").start(&site, &cluster.name_server);
        site.send("a", &[]);
        site.done(1);
        until("the commit", || cluster.brokers[0].committed(&site.topic, 0) == 1);
        let running = import(&site, &cluster.name_server, &[&site.topic]).ok();
        program.end(SIGTERM);
        until("the member to leave", || cluster.brokers[0].members(&site.topic) == 0);
        let stopped = import(&site, &cluster.name_server, &[&site.topic]).ok();
        for file in [running, stopped] {
            assert_in_order(&file, &["# UNKNOWN: the command", &site.topic]);
            site.write("imported.yaml", file);
            site.mqrun(&["check", "-c", "imported.yaml"]).ok();
        }
    }
}

#[test]
fn a_group_or_a_server_that_does_not_exist_is_named() {
    let site = Site::local();
    import(&site, &Cluster::shared(Version::V5).name_server, &["no-such-group"]).exits(1, "no-such-group");
    import(&site, &format!("127.0.0.1:{}", free_port()), &["inventory"]).exits(1, "127.0.0.1");
    import(&site, "127.0.0.1:1", &["not a name"]).exits(2, "use letters");
}
