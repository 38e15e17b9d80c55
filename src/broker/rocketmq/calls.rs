//! Turns each of a member's calls into its requests.

use super::group::Group;
use super::member::call::{Answer, Ask, Call, QueueId, Reply, Request};
use super::offsets::founding_lock;
use super::wire::code;

impl Group {
    pub async fn perform(&self, call: &Call) -> Answer {
        let (to, request) = match call {
            Call::Route(topic) => return self.broker.name_servers.route(topic).await.map(Reply::Route),
            Call::Broker { to, request, .. } => (to, request),
        };
        let member = &self.subscription.member;
        match request {
            Request::Join { first } => self.join(to, *first).await?,
            Request::Members => return self.members(to).await.map(Reply::Members),
            Request::Leave => {
                drop(self.insist(to, self.command(code::UNREGISTER).with("clientID", member)).await?)
            }
            Request::Lock(queues) => return self.lock(to, queues).await.map(Reply::Locked),
            Request::Unlock(queues) => self.unlock(to, member, queues).await?,
            Request::Free(queues) => {
                let founding = self.topics.iter().map(|topic| founding_lock(topic, to));
                let queues: Vec<QueueId> = queues.iter().cloned().chain(founding).collect();
                for previous in &self.subscription.previous {
                    self.unlock(to, previous, &queues).await?;
                }
            }
            Request::Establish { topic, shares, start } => self.establish(topic, shares, *start).await?,
            Request::Queue { id, ask, .. } => match ask {
                Ask::Read => return self.read(to, id).await.map(Reply::Offset),
                Ask::Commit(offset) => self.commit(to, id, *offset).await?,
                Ask::Pull { offset, messages, bytes, wait } => {
                    return self.pull(to, id, *offset, (*messages, *bytes), *wait).await;
                }
                Ask::SendBack { entry, level } => self.send_back(to, entry, *level).await?,
            },
        }
        Ok(Reply::Done)
    }
}
