//! What a resource needs of the gateway, if its program has listeners that mqrun supervises.

use std::time::Duration;

/// Spring reads the last as `rocketmq.name-server`, and the plain clients read the second.
pub(super) const VARIABLES: [&str; 3] = ["MQRUN_GATEWAY", "NAMESRV_ADDR", "ROCKETMQ_NAMESERVER"];

pub(crate) trait GatewayLink: Send + Sync {
    fn address(&self) -> String;

    /// What is missing, until each of the program's listeners has connected.
    fn absence(&self) -> Option<String>;

    fn has_disconnected(&self) -> bool;

    /// Ends what its listeners had.
    fn program_ended(&self);

    /// The groups that pass through.
    fn unsupervised(&self) -> Vec<String>;

    fn problems(&self) -> Vec<String>;
}

pub(super) async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
