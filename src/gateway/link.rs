//! The gateway as one program's resource sees it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use super::clients::Registration;
use super::{Gateway, State, Supervised};
use crate::resource::GatewayLink;
use crate::sync::lock;
use crate::text::printable;

struct Link {
    gateway: Arc<Gateway>,
    subscriptions: Vec<usize>,
}

impl Gateway {
    pub fn link(self: &Arc<Self>, resource: &str) -> Arc<dyn GatewayLink> {
        let own =
            (0..self.subscriptions.len()).filter(|index| self.subscriptions[*index].resource == resource);
        Arc::new(Link { gateway: self.clone(), subscriptions: own.collect() })
    }
}

impl Link {
    /// A listener that differs from the file has connected too. It holds its consumer, and does not fail the start.
    fn absence_of(&self, state: &State, subscription: usize) -> Option<String> {
        let (Supervised { group, topic, .. }, now) =
            (&self.gateway.subscriptions[subscription], Instant::now());
        let all: Vec<&Registration> =
            state.clients.registrations().map(|(_, registration)| registration).collect();
        let mut own = all.iter().filter(|one| one.data.group_name == *group).peekable();
        if own.peek().is_none() {
            return Some(format!(
                "no listener of group {group} has connected to the gateway; {}",
                self.advice(&all)
            ));
        }
        let is_expected =
            |one: &&&Registration| one.data.other_kind().is_none() && one.data.subscription(topic).is_some();
        let listener = own.find(is_expected)?;
        let is_pulling =
            listener.is_known(now) && state.queues.of(subscription).any(|queue| queue.is_pulling(now));
        (!is_pulling).then(|| {
            format!(
                "the listener of group {group} has connected, and does not pull {topic}; it must not be suspended, and must \
                 leave `clientRebalance` on and the allocation strategy as it is"
            )
        })
    }

    fn advice(&self, connected: &[&Registration]) -> String {
        let groups: BTreeSet<&str> = connected.iter().map(|one| one.data.group_name.as_str()).collect();
        if let Some(topic) = &lock(&self.gateway.routes).near_miss {
            let topic = printable(topic);
            return format!(
                "the program asks for {topic:.200}, so give both it and the broker in the file the same `namespace`"
            );
        }
        let mut advice = format!(
            "the program's name server must be {}, which a program that mqrun starts finds in MQRUN_GATEWAY, NAMESRV_ADDR and \
             ROCKETMQ_NAMESERVER; an address in its code, in `nameServer` or on its command line outranks those, so set that one \
             to $MQRUN_GATEWAY",
            self.gateway.address
        );
        if !groups.is_empty() {
            let names: Vec<&str> = groups.into_iter().take(10).collect();
            advice += &format!("; the groups that did connect are {}", printable(&names.join(", ")));
        }
        self.problems().iter().for_each(|problem| advice += &format!("; {problem}"));
        advice
    }
}

impl GatewayLink for Link {
    fn address(&self) -> String {
        self.gateway.address.to_string()
    }

    fn absence(&self) -> Option<String> {
        let state = lock(&self.gateway.state);
        self.subscriptions.iter().find_map(|subscription| self.absence_of(&state, *subscription))
    }

    fn has_disconnected(&self) -> bool {
        let state = lock(&self.gateway.state);
        let is_own = |group: &String| {
            self.subscriptions.iter().any(|index| self.gateway.subscriptions[*index].group == *group)
        };
        match self.subscriptions.len() == self.gateway.subscriptions.len() {
            true => !state.clients.has_connections(),
            // A producer's connection does not show which of the gateway's programs it belongs to.
            false => {
                !state.clients.registrations().any(|(_, registration)| is_own(&registration.data.group_name))
            }
        }
    }

    fn program_ended(&self) {
        let state = &mut *lock(&self.gateway.state);
        for index in &self.subscriptions {
            let Supervised { group, topic, .. } = &self.gateway.subscriptions[*index];
            state.queues.end_program(*index);
            state.clients.forget_clients_of(group, topic);
        }
        self.gateway.note_change();
    }

    fn unsupervised(&self) -> Vec<String> {
        let state = lock(&self.gateway.state);
        let groups = state.clients.registrations().map(|(_, registration)| &registration.data.group_name);
        let others: BTreeSet<&String> =
            groups.filter(|group| !self.gateway.supervises_group(group)).collect();
        others.into_iter().cloned().collect()
    }

    fn problems(&self) -> Vec<String> {
        self.gateway.problems.list()
    }
}
