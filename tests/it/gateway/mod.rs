//! Programs with stock clients, whose listeners mqrun supervises.

mod access;
mod acks;
mod amqp;
mod deploys;
mod fuzz;
mod grpc;
mod import;
mod learning;
mod messages;
mod no_file;
mod pop;

use crate::support::*;

fn site(client: Client, options: &str, settings: &str) -> Site {
    Site::on(&Cluster::shared(Version::V5), 1).listener(client, options, settings)
}

/// The group's offset on the site's one queue.
fn committed(site: &Site) -> u64 {
    Cluster::shared(Version::V5).brokers[0].committed(&site.topic, 0)
}

/// What this group's listeners in Listener.java have been given, in order of name.
fn seen_by(site: &Site, group: &str) -> Vec<String> {
    let own = site.seen().into_iter().filter(|seen| seen["group"] == group);
    let mut names: Vec<String> = own.map(|seen| seen["name"].as_str().unwrap().into()).collect();
    names.sort();
    names
}

pub(crate) fn times_begun(site: &Site, name: &str) -> usize {
    site.ledger().begins.iter().filter(|(body, _)| body == name).count()
}

/// Stops while the client has more messages than threads. Each handler takes more than half of `grace`.
fn stop_during_a_trial(site: &Site, client: Client, threads: usize) {
    let resource = App::new(site, client, "").env("WORK_MS", "6000").resource("gateway: main");
    site.configure(&format!("grace: 8s\n{resource}"), Site::LISTENER);
    let mut instance = site.start_listening();
    site.send_numbers(0..10 * threads);
    until("the trial", || site.status()["consumers"][0]["running"].as_u64().unwrap() > threads as u64);
    instance.stop();
    let ledger = site.ledger();
    assert_eq!(ledger.begins.len(), ledger.ends.len());
}

/// Sends these bytes, and waits until the gateway has closed the connection.
fn send_garbage(gateway: &str, bytes: &[u8]) {
    use std::io::Write;

    let mut stream = std::net::TcpStream::connect(gateway).unwrap();
    stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    stream.write_all(bytes).unwrap();
    let read = std::io::copy(&mut stream, &mut std::io::sink());
    assert!(!read.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock), "it is still open");
}

/// Runs it as `nobody`.
fn python_as_another_user(script: &str, argument: &str) -> Output {
    use std::os::unix::process::CommandExt;

    let mut command = std::process::Command::new("/usr/bin/python3");
    Output::of(command.args(["-c", script, argument]).current_dir("/").uid(65534).gid(65534))
}
