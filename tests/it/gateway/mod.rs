//! Programs with stock RocketMQ clients, whose listeners mqrun supervises.

mod access;
mod acks;
mod agreement;
mod deploys;
mod fuzz;
mod import;
mod messages;

use crate::support::*;

fn site(client: Client, options: &str, settings: &str) -> Site {
    Site::on(&Cluster::shared(Version::V5), 1).listener(client, options, settings)
}

/// The group's offset on the site's one queue.
fn committed(site: &Site) -> u64 {
    Cluster::shared(Version::V5).brokers[0].committed(&site.topic, 0)
}

fn times_begun(site: &Site, name: &str) -> usize {
    site.ledger().begins.iter().filter(|(body, _)| body == name).count()
}
