//! The gateway of each broker that has listeners. They last as long as the instance.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::config::{self, Plan};
use crate::error::{Error, Result};
#[cfg(feature = "rocketmq")]
use crate::gateway::Gateway;
use crate::handler::Handler;
use crate::resource::GatewayLink;

#[derive(Default)]
pub(super) struct Gateways {
    #[cfg(feature = "rocketmq")]
    by_broker: BTreeMap<String, Arc<Gateway>>,
    /// By resource.
    pub links: BTreeMap<String, Arc<dyn GatewayLink>>,
}

#[cfg(feature = "rocketmq")]
impl Gateways {
    pub fn open(plan: &Plan) -> Result<Self> {
        let mut gateways = Self::default();
        for name in plan.file.brokers.keys() {
            let listeners = plan.consumers.values().filter(|consumer| consumer.broker == *name);
            let listeners: Vec<_> = listeners.filter(|consumer| consumer.listener().is_some()).collect();
            let (config::Broker::RocketMq(broker), [_, ..]) = (plan.file.broker(name), &listeners[..]) else {
                continue;
            };
            let gateway = Gateway::open(&broker, &listeners);
            let gateway =
                gateway.map_err(|error| error.within(format_args!("the gateway of broker {name}")))?;
            for resource in listeners.iter().filter_map(|consumer| Some(&consumer.listener()?.resource)) {
                gateways.links.insert(resource.clone(), gateway.link(resource));
            }
            gateways.by_broker.insert(name.clone(), gateway);
        }
        Ok(gateways)
    }

    pub fn listener(&self, name: &str, config: &config::Consumer) -> Result<Arc<dyn Handler>> {
        let gateway =
            self.by_broker.get(&config.broker).ok_or_else(|| Error::failed("its broker has no gateway"))?;
        Ok(gateway.listener(name, config))
    }
}

#[cfg(not(feature = "rocketmq"))]
impl Gateways {
    pub fn open(plan: &Plan) -> Result<Self> {
        if supervised(plan).is_empty() { Ok(Self::default()) } else { Err(Error::lacks("rocketmq")) }
    }

    pub fn listener(&self, _: &str, _: &config::Consumer) -> Result<Arc<dyn Handler>> {
        Err(Error::lacks("rocketmq"))
    }
}

/// Each listener's resource, broker, group and topic. A program caches its routes, so a reload cannot change these.
pub(super) fn supervised(plan: &Plan) -> BTreeSet<[&String; 4]> {
    let mut all = BTreeSet::new();
    for consumer in plan.consumers.values() {
        let Some(listener) = consumer.listener() else { continue };
        all.extend(
            consumer
                .topics
                .iter()
                .map(|topic| [&listener.resource, &consumer.broker, &consumer.group, topic]),
        );
    }
    all
}
