//! An operator's view of a group as a whole: its members, and its pause.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use futures_util::FutureExt;
use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::Value;

use super::RETRY_PREFIX;
use super::admin::RocketAdmin;

use super::group::WireQueue;

use super::member::beat::Token;
use super::member::call::{Answer, FaultKind, Master, QueueId};
use super::presence::NONSENSE;
use super::wire::code;
use super::wire::heartbeat::SubscriptionData;
use crate::broker::admin::{GroupAdmin, Task};
use crate::broker::{MemberStatus, Parting};
use crate::error::{Error, Result};
use crate::text::{epoch_millis, printable};

/// Among the properties that a member gives for `mqadmin consumerStatus`.
pub(super) const WORK_PROPERTY: &str = "MQRUN_WORK";
/// The broker itself waits 10 s for a member that is frozen.
const ANSWER_WAIT: Duration = Duration::from_secs(3);

impl RocketAdmin {
    async fn masters(&self) -> Result<Vec<Master>> {
        let mut masters: Vec<Master> = self.queues().await?.concat().into_iter().map(|(to, _)| to).collect();
        masters.sort_by(|one, other| one.name.cmp(&other.name));
        masters.dedup();
        Ok(masters)
    }

    /// Each with a broker that lists it.
    async fn listed(&self) -> Result<BTreeMap<String, Master>> {
        let mut all = BTreeMap::new();
        for to in self.masters().await? {
            all.extend(self.group.members(&to).await?.into_iter().map(|member| (member, to.clone())));
        }
        Ok(all)
    }

    async fn ask_member(&self, to: &Master, id: &str) -> Result<MemberStatus> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct RunningInfo {
            #[serde(default)]
            properties: BTreeMap<String, Value>,
            #[serde(default)]
            mq_table: BTreeMap<String, Value>,
            #[serde(default)]
            subscription_set: Vec<SubscriptionData>,
        }

        let ask = self.group.command(code::RUNNING_INFO).with("clientId", id).with("jstackEnable", false);
        let info: RunningInfo = self.group.pulls.ask(to, ask).await?.success()?.json()?;
        let text = |name: &str| info.properties.get(name).and_then(Value::as_str);
        let queues = info.mq_table.keys().filter_map(|queue| serde_json::from_str::<WireQueue>(queue).ok());
        let topics = info.subscription_set.iter().filter(|one| !one.topic.starts_with(RETRY_PREFIX));
        Ok(MemberStatus {
            subscription: topics
                .map(|one| format!("{}: {}", one.topic, one.selector().expression()))
                .collect(),
            version: text("PROP_CLIENT_VERSION").map(Into::into),
            queues: queues
                .map(QueueId::from)
                .collect::<BTreeSet<_>>()
                .iter()
                .map(ToString::to_string)
                .collect(),
            work: text(WORK_PROPERTY).and_then(|work| serde_json::from_str(work).ok()),
            ..MemberStatus::named(id)
        })
    }

    async fn parting_on(&mut self, to: &Master, token: Token) -> Answer<Parting> {
        let (roster, key) = (self.group.roster(to), (to.name.to_string(), token));
        let mut silence = self.drain.silences.remove(&key).unwrap_or_default();
        if let Some(farewell) = roster.farewell_of(token).await? {
            return Ok(Parting::said(farewell.is_clean));
        }
        let sent = Instant::now();
        silence.observe(roster.look(token, silence.beat.map(|beat| beat.seat)).await?, sent, Instant::now());
        let is_silent = silence.beat.is_none() || silence.last_beat(false).is_some();
        self.drain.silences.insert(key, silence);
        Ok(if is_silent { Parting::Silent } else { Parting::Lingering })
    }

    /// A broker makes the retry topic, which the pause is kept under, for a group's first heartbeat.
    async fn check_records(&self, to: &Master) -> Result<()> {
        let (group, topic) = (&self.group, &self.group.subscriptions.retry_topic);
        let mut refusal = group.record_refusal(to, topic).await;
        if refusal.as_ref().is_err_and(|fault| fault.kind != FaultKind::Lost)
            && group.members(to).await?.is_empty()
        {
            group.join(to, true).await?;
            group.leave(to).await?;
            refusal = group.record_refusal(to, topic).await;
        }
        let why = refusal.unwrap_or_else(|fault| Some(fault.text));
        why.map_or(Ok(()), |why| {
            Err(Error::failed(format!("broker {} keeps no group records: {why}", to.name)))
        })
    }

    /// Takes and frees the locks that it can get, and ends those of dead members. Gives the queues that are left.
    async fn try_locks(&mut self, to: &Master, queues: Vec<QueueId>) -> Answer<Vec<QueueId>> {
        let (group, roster) = (&self.group, self.group.roster(to));
        self.locked.extend(queues.iter().map(|queue| (to.clone(), queue.clone())));
        let free = group.lock(to, &queues).await?;
        // So that a frozen holder knows, when it wakes, that the queue has been another's.
        join_all(free.iter().map(|queue| group.mark_taken(to, queue)))
            .await
            .into_iter()
            .collect::<Answer<()>>()?;
        group.unlock(to, &free).await?;
        self.locked.clear();
        let left: Vec<QueueId> = queues.into_iter().filter(|queue| !free.contains(queue)).collect();
        let holders = group.holders(to, &left).await?;
        for holder in holders.iter().flatten().collect::<BTreeSet<_>>() {
            let (silence, sent) =
                (self.drain.silences.entry((to.name.to_string(), *holder)).or_default(), Instant::now());
            silence.observe(
                roster.look(*holder, silence.beat.map(|beat| beat.seat)).await?,
                sent,
                Instant::now(),
            );
            if let Some(last) = silence.last_beat(true) {
                let its = left.iter().zip(&holders).filter(|(_, token)| **token == Some(*holder));
                roster.evict(last, &its.map(|(queue, _)| queue.clone()).collect::<Vec<_>>()).await?;
            }
        }
        Ok(left)
    }
}

impl GroupAdmin for RocketAdmin {
    fn members(&mut self, asks: bool) -> Task<'_, Vec<MemberStatus>> {
        async move {
            let (admin, listed) = (&*self, self.listed().await?);
            let describe = listed.iter().map(|(id, to)| async move {
                if !asks {
                    return MemberStatus::named(id);
                }
                let answer = crate::pace::within(ANSWER_WAIT, admin.ask_member(to, id)).await;
                answer.unwrap_or_else(|error| MemberStatus {
                    note: Some(format!("it cannot be asked: {error}")),
                    ..MemberStatus::named(id)
                })
            });
            Ok(join_all(describe.collect::<Vec<_>>()).await)
        }
        .boxed()
    }

    fn parting<'a>(&'a mut self, member: &'a str) -> Task<'a, Parting> {
        async move {
            let Some(token) = Token::of(member) else { return Ok(Parting::Silent) };
            let mut partings = Vec::new();
            for to in self.masters().await? {
                partings.push(self.parting_on(&to, token).await?);
            }
            Ok(partings.into_iter().max().unwrap_or(Parting::Silent))
        }
        .boxed()
    }

    fn holders<'a>(&'a mut self, members: &'a [String]) -> Task<'a, BTreeMap<String, String>> {
        async move {
            let by_token: BTreeMap<_, _> =
                members.iter().filter_map(|id| Some((Token::of(id)?, id))).collect();
            let mut all = BTreeMap::new();
            if by_token.is_empty() {
                return Ok(all);
            }
            let queues = self.queues().await?.concat();
            let by_broker: Vec<_> = queues.chunk_by(|(one, _), (other, _)| one == other).collect();
            for of_broker in by_broker {
                let ids: Vec<QueueId> = of_broker.iter().map(|(_, queue)| queue.clone()).collect();
                for (queue, token) in ids.iter().zip(self.group.holders(&of_broker[0].0, &ids).await?) {
                    let holder = token.and_then(|token| by_token.get(&token));
                    all.extend(holder.map(|holder| (queue.to_string(), (*holder).clone())));
                }
            }
            Ok(all)
        }
        .boxed()
    }

    fn stranger(&mut self) -> Task<'_, Option<String>> {
        async {
            if !self.group.broker.config.group_records {
                return Err(Error::failed("it is kept in a group record, and `group_records` is false"));
            }
            let stranger = self.listed().await?.into_keys().find(|member| Token::of(member).is_none());
            Ok(stranger.map(|member| format!("member {}", printable(&member))))
        }
        .boxed()
    }

    fn is_paused(&mut self) -> Task<'_, bool> {
        async {
            let masters = self.masters().await?;
            let answers = join_all(masters.iter().map(|to| self.group.is_paused(to))).await;
            // One broker's word of a resume is enough.
            if !self.group.pause.is_paused() && answers.iter().any(Answer::is_ok) {
                return Ok(false);
            }
            Ok(answers.into_iter().collect::<Answer<Vec<_>>>().map(|_| self.group.pause.is_paused())?)
        }
        .boxed()
    }

    fn set_paused(&mut self, is_paused: bool) -> Task<'_, ()> {
        async move {
            let (group, masters) = (&self.group, self.masters().await?);
            for to in &masters {
                self.check_records(to).await?;
                if !group.roster(to).sync_pause(&group.pause).await? && is_paused {
                    return Err(Error::failed(format!("on broker {}, {NONSENSE}", to.name)));
                }
            }
            group.pause.change(is_paused, epoch_millis(SystemTime::now()));
            for to in &masters {
                group.roster(to).write_pause(&group.pause).await?;
            }
            Ok(())
        }
        .boxed()
    }

    fn undrained(&mut self) -> Task<'_, Option<String>> {
        async {
            // With no locks on the broker, a member stays in the list until it has drained.
            if self.group.own_offsets.is_some() {
                return Ok(self
                    .listed()
                    .await?
                    .pop_first()
                    .map(|(member, _)| format!("member {} is still draining", printable(&member))));
            }
            let queues = match self.drain.left.take() {
                Some(left) => left,
                None => self.queues().await?.concat(),
            };
            let mut left = Vec::new();
            for of_broker in queues.chunk_by(|(one, _), (other, _)| one == other) {
                let (to, ids) = (&of_broker[0].0, of_broker.iter().map(|(_, queue)| queue.clone()).collect());
                left.extend(self.try_locks(to, ids).await?.into_iter().map(|queue| (to.clone(), queue)));
            }
            Ok(self
                .drain
                .left
                .insert(left)
                .first()
                .map(|(_, queue)| format!("{queue} is still locked by a member")))
        }
        .boxed()
    }
}
