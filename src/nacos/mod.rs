//! Holds every consumer while this instance is not online in Nacos, and registers it if asked to.

mod api;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::config::{self, SETTLE_WAIT};
use crate::error::Result;
use crate::hold::{Cause, Hold, Scope};
use crate::lifecycle::{Lifecycle, Machine, Phase};
use crate::problems::Problems;
use api::Api;

const LOOK_EVERY: Duration = Duration::from_millis(500);
const BEAT_EVERY: Duration = Duration::from_secs(4);
/// How long the list may lag behind a registration.
const LISTING_LAG: Duration = Duration::from_secs(3);
/// A server that has restarted lists nobody until the applications have registered again.
const RECOVERY: Duration = Duration::from_secs(30);
const REACHING: &str = "asking Nacos, whose last word stands meanwhile";
const FINDING: &str = "finding this instance in Nacos";

pub(crate) struct Follower {
    api: Api,
    config: config::Nacos,
    lifecycle: Lifecycle,
    problems: Arc<Problems>,
    was_online: bool,
    /// Nacos has the instance and does not list it, which is an operator's doing.
    is_disabled: bool,
    is_ours: bool,
    beaten_at: Option<Instant>,
    /// Until then, not being listed means nothing.
    excused_until: Instant,
}

impl Follower {
    /// Puts the hold on at once.
    pub fn new(config: &config::Nacos, lifecycle: &Lifecycle, problems: &Arc<Problems>) -> Result<Self> {
        lifecycle.hold(Hold::new(Scope::Everything, Cause::Nacos, "not yet seen online in Nacos"));
        Ok(Self {
            api: Api::new(config)?,
            config: config.clone(),
            lifecycle: lifecycle.clone(),
            problems: problems.clone(),
            was_online: false,
            is_disabled: false,
            is_ours: false,
            beaten_at: None,
            excused_until: Instant::now(),
        })
    }

    /// Begins once the resources are ready, and ends soon after a stop has begun.
    pub async fn follow(mut self) {
        let lifecycle = self.lifecycle.clone();
        let look = async {
            lifecycle.until(|machine| machine.phase() != Phase::Starting).await;
            loop {
                match if self.config.register { self.keep_registered().await } else { self.watch().await } {
                    Ok(()) => self.problems.clear(REACHING),
                    Err(error) => {
                        self.problems.report(REACHING, error);
                        self.beaten_at = None;
                        if !self.config.register && self.was_online {
                            self.excused_until = Instant::now() + RECOVERY;
                        }
                    }
                }
                sleep(LOOK_EVERY).await;
            }
        };
        tokio::select! {
            biased;
            () = lifecycle.until(Machine::is_stopping) => {}
            () = look => {}
        }
        // Deregistering would erase the operator's "offline". It expires by itself, and gets no traffic.
        if self.is_ours && !self.is_disabled {
            match timeout(SETTLE_WAIT, self.api.deregister()).await {
                Ok(Ok(())) => info!("deregistered"),
                Ok(Err(error)) => warn!("not deregistered, so it stays listed for 30 s: {error}"),
                Err(_) => warn!("not deregistered, so it stays listed for 30 s: no answer"),
            }
        }
    }

    async fn watch(&mut self) -> Result<()> {
        let mut listing = self.api.list().await?;
        if !listing.0 && Instant::now() < self.excused_until {
            if self.api.exists().await? != Some(true) {
                return Ok(());
            }
            // It may have registered since the list was made.
            sleep(LOOK_EVERY).await;
            listing = self.api.list().await?;
        }
        self.excused_until = Instant::now();
        self.conclude(listing);
        Ok(())
    }

    async fn keep_registered(&mut self) -> Result<()> {
        let listing @ (is_listed, _) = self.api.list().await?;
        // On r-nacos a beat would bring a missing instance back as online, so ask first where that is possible.
        let mut exists = if is_listed { Some(true) } else { self.api.exists().await? };
        let is_due = self.beaten_at.is_none_or(|at| at.elapsed() > BEAT_EVERY);
        if exists.is_none() || (exists == Some(true) && is_due) {
            (exists, self.beaten_at) = (Some(self.api.beat().await?), Some(Instant::now()));
        }
        self.is_ours = true;
        if exists == Some(false) {
            self.api.register(!self.is_disabled).await?;
            info!("registered{}", if self.is_disabled { ", still offline" } else { "" });
            (self.beaten_at, self.excused_until) = (Some(Instant::now()), Instant::now() + LISTING_LAG);
        } else if is_listed || self.excused_until <= Instant::now() {
            (self.is_disabled, self.excused_until) = (!is_listed, Instant::now());
            self.conclude(listing);
        }
        Ok(())
    }

    fn conclude(&mut self, (is_online, listed): (bool, usize)) {
        let config::Nacos { ip, port, service, .. } = &self.config;
        if is_online {
            self.was_online = true;
            self.problems.clear(FINDING);
            return self.lifecycle.lift(Scope::Everything, Cause::Nacos);
        }
        if !self.was_online && !self.is_disabled {
            let why = match listed {
                0 => "it lists no instance at all; check `service`, `group`, `cluster` and `namespace`",
                _ => {
                    "it lists only others; this one is offline or not registered, or `ip` or `port` is wrong"
                }
            };
            return self
                .problems
                .report(FINDING, format_args!("{ip}:{port} is not online in service {service}: {why}"));
        }
        let hold =
            Hold::new(Scope::Everything, Cause::Nacos, format_args!("{ip}:{port} is offline in Nacos"));
        if !self.lifecycle.read(|machine| machine.holds().any(|known| *known == hold)) {
            self.lifecycle.hold(hold);
        }
    }
}
