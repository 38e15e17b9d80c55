//! The gateway of each program that has one. They last as long as the instance.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::Notify;

use crate::config::{self, Listeners, Plan};
use crate::error::Result;
use crate::resource::GatewayLink;

#[derive(Default)]
pub(super) struct Gateways {
    /// By resource.
    pub links: BTreeMap<String, Arc<dyn GatewayLink>>,
    /// Notified when a program's listeners have changed.
    pub discoveries: Arc<Notify>,
}

impl Gateways {
    pub fn open(plan: &Plan) -> Result<Self> {
        let mut gateways = Self::default();
        for (name, resource) in &plan.file.resources {
            if let Some(config::Broker::RocketMq(broker)) =
                resource.gateway.as_ref().map(|name| plan.file.broker(name))
            {
                let link = gateways.open_one(&broker, resource);
                let link =
                    link.map_err(|error| error.within(format_args!("the gateway of resource {name}")))?;
                gateways.links.insert(name.clone(), link);
            }
        }
        gateways.guide(&plan.clone().with_listeners(gateways.listeners())?);
        Ok(gateways)
    }

    #[cfg(feature = "rocketmq")]
    fn open_one(
        &self,
        broker: &config::RocketMq,
        resource: &config::Resource,
    ) -> Result<Arc<dyn GatewayLink>> {
        crate::gateway::Gateway::open(broker, resource, self.discoveries.clone())
    }

    #[cfg(not(feature = "rocketmq"))]
    fn open_one(&self, _: &config::RocketMq, _: &config::Resource) -> Result<Arc<dyn GatewayLink>> {
        Err(crate::error::Error::lacks("rocketmq"))
    }

    pub fn listeners(&self) -> BTreeMap<String, Listeners> {
        self.links.iter().map(|(name, link)| (name.clone(), link.listeners())).collect()
    }

    pub fn guide(&self, plan: &Plan) {
        for (name, guidance) in &plan.guidance {
            self.links[name].guide(guidance.clone());
        }
    }
}
