//! Keeps track of which supervised groups still have members that consume by POP.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::broker::rocketmq::pop::Lookout;
use crate::gateway::Gateway;
use crate::sync::lock;

/// A new client begins to pop a second after the proxy has heard of it.
const LOOK_EVERY: Duration = Duration::from_millis(400);

impl Gateway {
    /// Never ends.
    pub(super) async fn watch_for_pop(self: Arc<Self>) {
        let mut lookout = Lookout::new(&self.name_servers, &self.brokers);
        loop {
            let (groups, own) = self.grpc_groups();
            const SUBJECT: &str = "looking for members that consume by POP";
            let mut looked = lookout.read_heartbeats().await;
            for (group, topics) in groups.iter().filter(|_| looked.is_ok()).collect::<Vec<_>>() {
                match lookout.pop_members(group, topics, &own).await {
                    Ok(members) => self.act(|state, _| {
                        let before = state.grpc.pop_members.insert(group.clone(), members.clone());
                        state.grpc.effects.has_news |= before != Some(members);
                    }),
                    Err(fault) => looked = looked.and(Err(fault)),
                }
            }
            match lookout.fault().cloned().map_or(looked, Err) {
                Ok(()) => self.problems.clear(SUBJECT),
                Err(fault) => self.problems.report(SUBJECT, fault.text),
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// The topics of each, and the ids of their clients.
    fn grpc_groups(&self) -> (BTreeMap<String, BTreeSet<String>>, BTreeSet<String>) {
        let state = lock(&self.state);
        let (mut groups, mut own) = (BTreeMap::<String, BTreeSet<String>>::new(), BTreeSet::new());
        for (id, client) in &state.grpc.clients {
            let topics = state
                .program
                .clients
                .get(id, &client.group)
                .into_iter()
                .flat_map(|one| one.subscription.topics.keys());
            groups.entry(client.group.clone()).or_default().extend(topics.cloned());
            own.insert(id.to_string());
        }
        (groups, own)
    }
}
