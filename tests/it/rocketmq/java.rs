//! Beside the Apache Java client and its tools.

use std::process::Command;

use crate::support::*;

/// The 5.3.3 client speaks to either broker.
pub fn java(site: &Site, cluster: &Cluster, verb: &str) -> Command {
    let mut command = launcher(Version::V5, "java", &site.path("java"));
    command.current_dir(site.path("")).arg(format!("{ROOT}/tests/fixtures/JavaClient.java"));
    command.args([verb, &cluster.name_server, &site.topic]);
    command
}

#[test]
fn java_reads_what_mqrun_sends() {
    let cluster = Cluster::shared(Version::V5);
    let sent = Output::of(&mut java(&Site::on(&cluster, 7), &cluster, "send")).ok();
    let queue = sent.split_once("the key's queue is ").unwrap().1.lines().next().unwrap();
    let site = Site::on(&cluster, 7);
    let labels = ["--tag", "已付款", "--key", "订单-1", "--key", "second", "--property", "colour=红"];
    site.send(&format!("一 two {}", "x".repeat(100_000)), &labels);
    let single = site.mqrun(&[&["send", &site.topic, "single"], &labels[..]].concat()).ok();
    site.send_input("", &[&["--file", "-"], &labels[..]].concat()).ok();
    let mut consumer = Process::spawn(&mut java(&site, &cluster, "consume"));
    for name in ["一", "two", "bytes:100000", "single", ""] {
        consumer.logs(&format!("got|{name}|已付款|订单-1 second|红|{queue}|"));
    }
    consumer.logs(single.trim().strip_prefix("sent ").unwrap());
}

#[test]
fn a_group_migrates_from_java_and_back_with_nothing_lost() {
    let cluster = Cluster::shared(Version::V5);
    let site = Site::on(&cluster, 8).with("", "concurrency: 16");
    let start_java = || {
        let mut member = Process::spawn(&mut java(&site, &cluster, "consume"));
        member.logs("got|");
        member
    };
    let (load, mut group) = (Load::start(&site, 100), Group::new(&site, Member::Rust, 0));
    for mut old in [start_java(), start_java()] {
        group.join();
        old.end(SIGTERM);
    }
    let _new = [(); 2].map(|()| {
        let new = start_java();
        group.leave();
        new
    });
    let sent = load.finish();
    site.done(sent);
}

#[test]
fn mqadmin_shows_the_members() {
    for cluster in [Version::V5, Version::V4].map(Cluster::shared) {
        let site = Site::on(&cluster, 2).worker("");
        site.send_numbers(0..10);
        let mut app = site.start();
        site.done(10);
        until("the commits", || (0..2).all(|queue| cluster.brokers[0].committed(&site.topic, queue) == 5));
        let member = site.member_id();
        let ask =
            |command: &str, more: &[&str]| cluster.admin(&[&[command, "-g", &site.topic], more].concat());
        assert_in_order(&ask("consumerConnection", &[]), &[&member, &site.topic, "CONSUME_PASSIVELY"]);
        let host = member.split_once('@').unwrap().0;
        assert_in_order(
            &ask("consumerProgress", &["-s", "true"]),
            &[&site.topic, " 5 ", " 5 ", host, "Diff Total: 0"],
        );
        assert_in_order(&ask("consumerStatus", &["-i", &member]), &["mqrun", "Consumer Offset", &site.topic]);
        app.stop();
    }
}
