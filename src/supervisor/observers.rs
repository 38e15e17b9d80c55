//! Starts what stands beside an instance and watches: Nacos, the metrics port and the alerts.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::operator::Operator;
use crate::error::Result;
use crate::nacos::Follower;
use crate::observe::alert::Alerter;
use crate::observe::server::Server;
use crate::tasks::Tasks;

pub(super) struct Observers {
    alerters: Tasks,
    ended: CancellationToken,
}

impl Observers {
    pub async fn start(operator: &Arc<Operator>, drains: &Tasks) -> Result<Self> {
        let (plan, alerters, ended) = (operator.consumers.plan(), Tasks::default(), CancellationToken::new());
        if let Some(metrics) = &plan.file.metrics {
            crate::tasks::spawn(Server::bind(&metrics.listen).await?.serve(operator.clone()));
        }
        if let Some(nacos) = &plan.file.nacos {
            let follower = Follower::new(nacos, &operator.lifecycle, &operator.consumers.problems)?;
            drains.spawn(follower.follow().instrument(tracing::info_span!("nacos")));
        }
        for alert in &plan.file.alerts {
            alerters.spawn(
                Alerter::new(alert, &operator.consumers.problems)?.watch(operator.clone(), ended.clone()),
            );
        }
        crate::tasks::spawn(operator.clone().watch_gate());
        let consumers = operator.consumers.clone();
        crate::tasks::spawn(async move {
            loop {
                consumers.sample();
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        Ok(Self { alerters, ended })
    }

    /// Waits briefly for the last alerts.
    pub async fn finish(self) {
        self.ended.cancel();
        self.alerters.wait().await;
    }
}
