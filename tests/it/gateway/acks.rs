//! No message is acked that its listener has not finished.

use super::{committed, site, times_begun};
use crate::support::*;

#[test]
fn a_message_that_a_filter_hook_drops_has_failed() {
    for (client, options, settings) in
        [(Client::Java5, "hook", ""), (Client::Java4, "hook,orderly", "ordered: true")]
    {
        let site = site(client, options, &format!("retry: {{backoff: 1s}}, {settings}"));
        site.send("a dropped b", &[]);
        let mut instance = site.start();
        site.done(3);
        instance.logs("the listener's client dropped it").stop();
        assert_eq!(site.attempts("dropped"), [2], "{client:?}");
    }
}

fn reconnects_in_mid_handler(client: Client) {
    let (site, gateway) = Site::on(&Cluster::shared(Version::V5), 1).with_gateway();
    let cable = Cable::before_gateway(&gateway);
    site.supervise(
        &App::new(&site, client, "").env("NAMESRV_ADDR", &cable.name_server),
        "retry: {backoff: 1s}",
    );
    site.send("a gate:1", &[]);
    let mut instance = site.start();
    site.begun(2);
    cable.set(Flow::Cut);
    instance.logs("is not pulling");
    cable.set(Flow::Open);
    site.send("gate:2", &[]);
    site.write("gate:1", "");
    until("the next message", || times_begun(&site, "gate:2") == 1);
    // The end of the first must not be taken for the end of the second.
    until("the commit", || committed(&site) == 2);
    sleep_ms(2000);
    assert_eq!(committed(&site), 2);
    site.write("gate:2", "");
    site.done(3);
    instance.stop();
    site.assert_exactly_once(3);
}

#[test]
fn java_reconnects_in_mid_handler() {
    reconnects_in_mid_handler(Client::Java5);
}

#[test]
fn go_reconnects_in_mid_handler() {
    reconnects_in_mid_handler(Client::Go212);
}

#[test]
fn a_handler_from_before_a_reload_acks_no_later_message() {
    let site = Site::on(&Cluster::shared(Version::V5), 1);
    let top = format!("grace: 1s\n{}", App::new(&site, Client::Go212, "").resource(""));
    site.configure(&top, &format!("timeout: 2s, prefetch: {{messages: 20}}, {}", Site::LISTENER));
    site.send("a gate:1", &[]);
    let mut instance = site.start();
    site.begun(2);
    site.configure(&top, &format!("timeout: 2s, prefetch: {{messages: 30}}, {}", Site::LISTENER));
    assert_ne!(site.mqrun(&["reload"]).code, 0);
    site.send("gate:2", &[]);
    site.write("gate:1", "");
    until("the next message", || times_begun(&site, "gate:2") == 1);
    until("the commit", || committed(&site) == 2);
    sleep_ms(2000);
    assert_eq!(committed(&site), 2);
    site.write("gate:2", "");
    site.done(3);
    instance.stop();
}

#[test]
fn what_a_killed_program_was_running_runs_again() {
    let site = site(Client::Go, "", "retry: {max: 0}");
    site.send("gate:1 gate:2", &[]);
    let mut instance = site.start();
    site.begun(2);
    signal(site.app_pid().unwrap(), SIGKILL);
    instance.logs_times("the listener has started", 2);
    ["gate:1", "gate:2"].iter().for_each(|gate| site.write(gate, ""));
    site.done(2);
    instance.stop();
    assert_eq!(site.dead_letters(), 0);
}

#[test]
fn kills_and_cuts_lose_nothing() {
    listener_under_faults(Client::Java5, 6);
}

#[test]
fn an_orderly_go_listener_does_not_ack_past_a_message_that_it_has_given_up() {
    let site = site(Client::Go, "orderly,later", "ordered: true, batch: 2, timeout: 1s");
    site.send("fail:9 b", &[]);
    let mut instance = site.start();
    site.status_shows("returned without a commit");
    assert_eq!((times_begun(&site, "fail:9"), times_begun(&site, "b"), committed(&site)), (1, 0, 0));
    site.mqrun(&["stop", "--force"]);
    instance.wait();
    assert_eq!(committed(&site), 0);
}

#[test]
fn a_message_leaves_a_consumer_that_has_shut_down_in_a_program_that_lives_on() {
    let site = site(Client::Go, "stays", "");
    site.send("gate:1", &[]);
    let mut instance = site.start();
    site.begun(1);
    signal(site.app_pid().unwrap(), SIGUSR1);
    instance.logs("the listener's client shut down").stop();
    assert_eq!(committed(&site), 0);
}
