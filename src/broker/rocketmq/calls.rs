//! Turns each of a member's calls into its requests.

use std::time::Duration;

use super::group::Group;
use super::member::call::{Answer, Ask, Call, NoteChange, Noted, QueueId, Reply, Request};
use super::offsets::founding_lock;
use super::wire::code;

/// How often to ask whether a topic was made again, while messages flow and while none do.
const BUSY_CHECK: Duration = Duration::from_secs(1);
const IDLE_CHECK: Duration = Duration::from_secs(60);

impl Group {
    pub async fn perform(&self, call: &Call) -> Answer {
        let (to, request) = match call {
            Call::Route(topic) => return self.broker.name_servers.route(topic).await.map(Reply::Route),
            Call::Broker { to, request, .. } => (to, request),
        };
        let member = &self.member;
        match request {
            Request::Join { first } => self.join(to, *first).await?,
            Request::Members => return self.members(to).await.map(Reply::Members),
            Request::Leave => {
                drop(self.insist(to, self.command(code::UNREGISTER).with("clientID", member)).await?)
            }
            Request::Lock(queues) => return self.lock(to, queues).await.map(Reply::Locked),
            Request::Unlock(queues) => {
                self.history.forget(queues);
                self.unlock(to, member, queues).await?;
            }
            Request::Free(queues) => {
                let founding = self.subscriptions.names().map(|topic| founding_lock(topic, to));
                let queues: Vec<QueueId> = queues.iter().cloned().chain(founding).collect();
                for previous in &self.previous {
                    self.unlock(to, previous, &queues).await?;
                }
            }
            Request::Establish { topic, shares, start } => self.establish(topic, shares, *start).await?,
            Request::Queue { id, ask, .. } => match ask {
                Ask::Read => {
                    let stored = self.recall(to, id).await?;
                    let note = if stored.is_some() { self.read_note(to, id).await? } else { Noted::Absent };
                    return Ok(Reply::Offset(stored, note));
                }
                Ask::Commit(1.., _) | Ask::Commit(_, NoteChange::Write(_))
                    if self.is_remade(to, id, BUSY_CHECK).await? =>
                {
                    return Ok(Reply::Reset(0));
                }
                Ask::Commit(offset, change) => {
                    match change {
                        NoteChange::Keep => {}
                        NoteChange::Erase => self.note_place(to, id).write(None).await?,
                        NoteChange::Write(note) => self.note_place(to, id).write(Some(note)).await?,
                    }
                    self.commit(to, id, *offset).await?
                }
                Ask::Pull { offset, messages, bytes, wait } => {
                    let reply = self.pull(to, id, *offset, (*messages, *bytes), *wait).await?;
                    let fresh_for = match &reply {
                        Reply::Reset(_) => return Ok(reply),
                        Reply::Pulled { next, .. } if next == offset && *offset == 0 => return Ok(reply),
                        Reply::Pulled { next, .. } if next == offset => IDLE_CHECK,
                        Reply::Pulled { .. } if *offset > 0 => BUSY_CHECK,
                        _ => Duration::ZERO,
                    };
                    return Ok(if self.is_remade(to, id, fresh_for).await? {
                        Reply::Reset(0)
                    } else {
                        reply
                    });
                }
                Ask::SendBack { entry, level } => self.send_back(to, entry, *level).await?,
            },
        }
        Ok(Reply::Done)
    }
}
