//! One connection from a program. On a port that stands for a real broker, it has one to that broker behind it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use super::requests::Next;
use super::upstream::{self, Stream};
use super::{Outgoing, Reply, access};
use crate::broker::rocketmq::wire::{Command, status};
use crate::error::{Context, Error, Result};
use crate::gateway::Gateway;
use crate::gateway::clients::ConnectionId;
use crate::process::Peer;
use crate::sync::lock;

/// As a broker has it.
const MAX_FRAME: usize = 16 << 20;
const MAX_LOOKUPS: usize = 64;
/// How long another user gets to send a signed request.
const STRANGER_WAIT: Duration = Duration::from_secs(10);
const TLS_HANDSHAKE: [u8; 2] = [0x16, 0x03];

type Frames<S> = FramedRead<S, LengthDelimitedCodec>;

/// Each frame keeps its length before it.
fn frames<S: AsyncRead>(stream: S) -> Frames<S> {
    LengthDelimitedCodec::builder()
        .max_frame_length(MAX_FRAME)
        .length_adjustment(4)
        .num_skip(0)
        .new_read(stream)
}

struct Connection {
    gateway: Arc<Gateway>,
    id: ConnectionId,
    program: Frames<TcpStream>,
    outgoing: mpsc::UnboundedReceiver<Outgoing>,
    /// The real broker's address. None on the gateway's own port.
    broker: Option<Arc<str>>,
    /// Opened for the first request that needs it, so that a listener works while that broker is down.
    upstream: Option<Frames<Box<dyn Stream>>>,
    lookups: FuturesUnordered<BoxFuture<'static, ()>>,
}

pub(super) async fn serve(
    gateway: Arc<Gateway>,
    stream: TcpStream,
    broker: Option<Arc<str>>,
    _: OwnedSemaphorePermit,
) {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let id = COUNT.fetch_add(1, Relaxed);
    let (sender, outgoing) = mpsc::unbounded_channel();
    lock(&gateway.state).connections.insert(id, sender);
    let connection = Connection {
        gateway: gateway.clone(),
        id,
        program: frames(stream),
        outgoing,
        broker,
        upstream: None,
        lookups: FuturesUnordered::new(),
    };
    if let Err(error) = connection.run().await {
        gateway.problems.report("the gateway closed a connection", error);
    }
    gateway.act(|state, now| {
        state.connections.remove(&id);
        state.remoting.disconnect(&mut state.program, id, now);
    });
}

/// None once the program has closed the connection.
fn received(program: &Frames<TcpStream>, read: Option<std::io::Result<BytesMut>>) -> Result<Option<Bytes>> {
    match read {
        Some(Ok(frame)) => Ok(Some(frame.freeze())),
        Some(Err(_)) if program.read_buffer().starts_with(&TLS_HANDSHAKE) => Err(Error::failed(
            "its client speaks TLS; turn `tlsEnable` or `useTLS` off in the program, and give the broker `tls` in the file",
        )),
        Some(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
            Err(Error::failed("it sent a frame of more than 16 MiB, or something that is no frame"))
        }
        // That is how a program ends.
        Some(Err(_)) | None => Ok(None),
    }
}

impl Connection {
    async fn run(mut self) -> Result<()> {
        self.program.get_ref().set_nodelay(true).context("cannot set it up")?;
        if !self.admit().await? {
            return Ok(());
        }
        let mut commands = Vec::new();
        loop {
            let from_broker = async {
                match &mut self.upstream {
                    Some(upstream) => upstream.next().await,
                    None => std::future::pending().await,
                }
            };
            let to_program = tokio::select! {
                biased;
                1.. = self.outgoing.recv_many(&mut commands, 64) => {
                    let mut bytes = BytesMut::new();
                    for command in commands.drain(..) {
                        match command {
                            Outgoing::ToProgram(command) => command.encode(&mut bytes)?,
                            Outgoing::ToBroker(command) => self.send_own(command).await?,
                        }
                    }
                    bytes
                }
                Some(()) = self.lookups.next() => continue,
                frame = from_broker => match frame {
                    Some(frame) => frame.context("reading from the broker")?,
                    // The program must notice that, as it would without the gateway.
                    None => return Ok(()),
                },
                read = self.program.next(), if self.lookups.len() < MAX_LOOKUPS => {
                    let Some(frame) = received(&self.program, read)? else { return Ok(()) };
                    self.handle(frame).await?;
                    continue;
                }
            };
            if let Err(error) = self.program.get_mut().write_all(&to_program).await {
                // What it sent before it went may hold an ack.
                tracing::debug!("cannot write to a program: {error}");
            }
        }
    }

    /// Handles the first request, if it comes from one who may use the gateway. False if none comes.
    async fn admit(&mut self) -> Result<bool> {
        let peer = access::peer(self.program.get_ref(), self.gateway.bypass.process_group()).await?;
        let is_trusted = peer == Peer::Own;
        let read = match is_trusted {
            true => self.program.next().await,
            false => tokio::time::timeout(STRANGER_WAIT, self.program.next()).await.unwrap_or(None),
        };
        let Some(frame) = received(&self.program, read)? else { return Ok(false) };
        let request = Command::decode(&frame)?;
        if !is_trusted && !access::is_signed(&request, &self.gateway.broker) {
            if peer == Peer::Gone {
                tracing::info!(
                    "a client closed its connection before its user could be told, so its request is not served"
                );
                return Ok(false);
            }
            let why = "it comes from another user, and is not signed with the broker's `access_key` and `secret_key`";
            let refusal =
                Command::new(status::NO_PERMISSION).with_remark(format_args!("mqrun refuses it: {why}"));
            let mut bytes = BytesMut::new();
            refusal.sent_by_server().responding_to(request.opaque()).encode(&mut bytes)?;
            self.program.get_mut().write_all(&bytes).await.context(why)?;
            return Err(Error::failed(why));
        }
        self.gateway.act(|state, now| state.remoting.connect(&mut state.program, self.id, now));
        self.handle(frame).await.map(|()| true)
    }

    async fn handle(&mut self, frame: Bytes) -> Result<()> {
        let request = Command::decode(&frame)?;
        let next = self.gateway.act(|state, now| match self.broker {
            None => state.remoting.answer_at_home(&mut state.program, &request, self.id, now),
            Some(_) => state.remoting.answer_for_broker(&mut state.program, &request, self.id, now),
        });
        match next? {
            Next::Done => Ok(()),
            Next::Lookup => {
                let (gateway, reply) = (self.gateway.clone(), Reply::to(&request, self.id));
                self.lookups.push(Box::pin(async move {
                    let response = gateway.look_up(request).await;
                    gateway.act(|state, _| state.remoting.effects.answer(reply, response));
                }));
                Ok(())
            }
            Next::PassOn => self.pass_on(&request, &frame).await,
            Next::Replace(replacement) => self.send_own(replacement).await,
        }
    }

    /// A request that the gateway has made or changed goes with mqrun's signature.
    async fn send_own(&mut self, request: Command) -> Result<()> {
        let mut bytes = BytesMut::new();
        access::signed(request.clone(), &self.gateway.broker).encode(&mut bytes)?;
        self.pass_on(&request, &bytes).await
    }

    async fn pass_on(&mut self, request: &Command, frame: &[u8]) -> Result<()> {
        let Some(broker) = &self.broker else { return Ok(()) };
        let upstream = match &mut self.upstream {
            Some(upstream) => upstream,
            none => match upstream::connect(broker, self.gateway.broker.tls.as_ref()).await {
                Ok(stream) => none.insert(frames(stream)),
                Err(error) if request.is_response() => return Err(error),
                // A producer tries another broker after this answer. Older ones do not notice a closed connection.
                Err(error) => {
                    let refusal = Command::new(status::SYSTEM_ERROR)
                        .with_remark(format_args!("mqrun's gateway: {error}"));
                    let reply = Reply::to(request, self.id);
                    self.gateway.act(|state, _| state.remoting.effects.answer(reply, refusal));
                    self.gateway.problems.report("the gateway cannot reach a broker", error);
                    return Ok(());
                }
            },
        };
        let stream = upstream.get_mut();
        stream
            .write_all(frame)
            .await
            .and(stream.flush().await)
            .context(format_args!("writing to broker {broker}"))
    }
}
