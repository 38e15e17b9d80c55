//! Programs with stock RocketMQ clients, whose listeners mqrun supervises.

mod access;
mod acks;
mod deploys;
mod fuzz;
mod import;
mod learning;
mod messages;
mod no_file;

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
