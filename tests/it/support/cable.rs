//! A TCP proxy in front of servers, to cut, stall and half-close connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use std::time::Duration;

use futures_util::TryFutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::{Cluster, Place, free_port};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Open,
    /// Connections are closed, new ones too.
    Cut,
    /// Connections are closed, and a new one gets no answer, as from a machine that is off.
    Deaf,
    /// Nothing moves, and nobody is told.
    Stalled,
    /// Requests arrive, but the client is told that no more answers will.
    HalfClosed,
    /// A RocketMQ answer that holds this number says that the broker is busy.
    BusyFor(u64),
}

pub struct Cable {
    pub name_server: String,
    flow: watch::Sender<Flow>,
    requests: Arc<AtomicUsize>,
    _runtime: tokio::runtime::Runtime,
}

impl Cable {
    pub fn new(cluster: &Cluster) -> Self {
        let [name_server, broker] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        // Routes must name the cable in place of the broker.
        let swap = (cluster.brokers[0].0.clone(), broker.clone());
        Self::lay(&[(name_server, cluster.name_server.clone()), (broker, swap.0.clone())], swap)
    }

    /// Makes the URL of a shared server lead through it.
    pub fn before(place: &mut Place) -> Self {
        let [from, to] = [free_port(), place.kind.shared_port()].map(|port| format!("127.0.0.1:{port}"));
        place.url = place.url.replace(&to, &from);
        Self::lay(&[(from, to.clone())], (to.clone(), to))
    }

    pub fn before_gateway(gateway: &str) -> Self {
        let from = format!("127.0.0.1:{}", free_port());
        Self::lay(&[(from.clone(), gateway.into())], (gateway.into(), from))
    }

    fn lay(ends: &[(String, String)], swap: (String, String)) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (flow, swap, name_server) = (watch::Sender::new(Flow::Open), Arc::new(swap), ends[0].0.clone());
        let requests = Arc::<AtomicUsize>::default();
        for (from, to) in ends.iter().cloned() {
            let requests = requests.clone();
            let (listener, mut flow, swap) =
                (runtime.block_on(TcpListener::bind(from)).unwrap(), flow.subscribe(), swap.clone());
            runtime.spawn(async move {
                while let Ok(client) = accept(&listener, &mut flow).await {
                    tokio::spawn(carry(client, to.clone(), flow.clone(), swap.clone(), requests.clone()));
                }
            });
        }
        Self { name_server, flow, requests, _runtime: runtime }
    }

    /// How many RocketMQ frames its clients have sent, as long as those are small.
    pub fn requests(&self) -> usize {
        self.requests.load(Relaxed)
    }

    pub fn set(&self, flow: Flow) {
        self.flow.send_replace(flow);
    }
}

async fn accept(listener: &TcpListener, flow: &mut watch::Receiver<Flow>) -> std::io::Result<TcpStream> {
    loop {
        tokio::select! {
        biased;
        Ok(()) = flow.wait_for(|flow| *flow == Flow::Deaf).map_ok(drop) => {}
        client = listener.accept() => return Ok(client?.0),
        }
        // The kernel drops what comes to a full backlog.
        let (address, mut crowd) = (listener.local_addr()?, Vec::new());
        while let Ok(stream) = std::net::TcpStream::connect_timeout(&address, Duration::from_millis(50)) {
            crowd.push(stream);
        }
        drop(flow.wait_for(|flow| *flow != Flow::Deaf).await);
    }
}

async fn carry(
    mut client: TcpStream,
    to: String,
    flow: watch::Receiver<Flow>,
    swap: Arc<(String, String)>,
    requests: Arc<AtomicUsize>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(to).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((from_client, mut to_client), (from_server, mut to_server)) = (client.split(), server.split());
    let becomes = |wanted| {
        let mut flow = flow.clone();
        async move { drop(flow.wait_for(|flow| *flow == wanted).await) }
    };
    let answers = async {
        tokio::select! {
            biased;
            () = becomes(Flow::HalfClosed) => {}
            ended = copy(from_server, &mut to_client, flow.clone(), &swap, None) => return ended,
        }
        to_client.shutdown().await?;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        () = becomes(Flow::Cut) => Ok(()),
        () = becomes(Flow::Deaf) => Ok(()),
        ended = answers => ended,
        ended = copy(from_client, &mut to_server, flow.clone(), &swap, Some(&requests)) => ended,
    }
}

async fn copy(
    mut from: ReadHalf<'_>,
    to: &mut WriteHalf<'_>,
    mut flow: watch::Receiver<Flow>,
    (old, new): &(String, String),
    frames: Option<&AtomicUsize>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let count = from.read(&mut buffer).await?;
        if flow.wait_for(|flow| *flow != Flow::Stalled).await.is_err() || count == 0 {
            return Ok(());
        }
        let mut rest = &buffer[..count];
        while let (Some(frames), Some((size, after))) = (frames, rest.split_first_chunk()) {
            frames.fetch_add(1, Relaxed);
            rest = after.get(u32::from_be_bytes(*size) as usize..).unwrap_or_default();
        }
        if let (None, Flow::BusyFor(number)) = (frames, *flow.borrow()) {
            mark_busy(&mut buffer[..count], number.to_string().as_bytes());
        }
        // One read can hold several routes.
        let mut from = 0;
        while let Some(at) = buffer[from..count].windows(old.len()).position(|part| part == old.as_bytes()) {
            from += at + old.len();
            buffer[from - old.len()..from].copy_from_slice(new.as_bytes());
        }
        to.write_all(&buffer[..count]).await?;
    }
}

fn mark_busy(mut frames: &mut [u8], text: &[u8]) {
    while let Some(size) = frames.first_chunk().map(|size| 4 + u32::from_be_bytes(*size) as usize)
        && let Some(frame) = frames.split_off_mut(..size)
    {
        if frame.windows(text.len()).any(|part| part == text) {
            // The broker answers in JSON, whichever header the request has.
            let header = &mut frame[8..];
            assert!(header.starts_with(br#"{"code":0,"#), "{}", header.escape_ascii());
            header[8] = b'2';
        }
    }
}
