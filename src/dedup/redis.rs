//! Claims and records in Redis: one string for each key, which holds its holder or `done`.

use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use redis::aio::MultiplexedConnection;
use redis::sentinel::{Sentinel, SentinelNodeConnectionInfo};
use redis::{AsyncConnectionConfig, Client, ConnectionInfo, IntoConnectionInfo, RedisResult, Script};
use tokio::sync::Mutex;

use super::{Round, Store, Verdict};
use crate::config::RedisUrl;
use crate::error::{Context, Error, Result};
use crate::sync::lock;

/// The number is the format's version.
const PREFIX: &str = "mqrun:1:";
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(4));

const CHECK_LASTS: Duration = Duration::from_secs(5);

const ROUND: &str = "
local holder, keep, lease = ARGV[1], ARGV[2], ARGV[3]
local finished, released, renewed = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local void, verdicts = {[holder] = true}, {}
for index = 7, #ARGV do void[ARGV[index]] = true end
for index, key in ipairs(KEYS) do
  if index <= finished then
    redis.call('SET', key, 'done', 'PX', keep)
  elseif index <= released then
    if redis.call('GET', key) == holder then redis.call('DEL', key) end
  elseif index <= renewed then
    if redis.call('GET', key) == holder then redis.call('PEXPIRE', key, lease) end
  elseif redis.call('SET', key, holder, 'PX', lease, 'NX') then
    verdicts[index - renewed] = 0
  else
    local found = redis.call('GET', key)
    if void[found] then redis.call('SET', key, holder, 'PX', lease) end
    verdicts[index - renewed] = void[found] and 0 or found == 'done' and 1 or 2
  end
end
return verdicts";

pub(crate) struct Redis {
    server: RedisUrl,
    /// With Sentinel, all but its address.
    master: ConnectionInfo,
    script: Script,
    connection: Mutex<Option<MultiplexedConnection>>,
    /// When it was last found to evict nothing.
    checked_at: std::sync::Mutex<Option<Instant>>,
}

impl Redis {
    pub fn new(server: &RedisUrl) -> Result<Self> {
        // The error says only that the program has chosen a provider already.
        drop(rustls::crypto::aws_lc_rs::default_provider().install_default());
        let master = server.master.0.as_str().into_connection_info().context(server)?;
        Ok(Self {
            server: server.clone(),
            master,
            script: Script::new(ROUND),
            connection: Mutex::default(),
            checked_at: Default::default(),
        })
    }

    async fn client(&self) -> RedisResult<Client> {
        let Some((name, sentinels)) = &self.server.sentinels else {
            return Client::open(self.master.clone());
        };
        let mut master = SentinelNodeConnectionInfo::default()
            .set_redis_connection_info(self.master.redis_settings().clone());
        if self.server.master.0.scheme() == "rediss" {
            master = master.set_tls_mode(redis::TlsMode::Secure);
        }
        Sentinel::build(sentinels.iter().map(|sentinel| sentinel.0.as_str()).collect())?
            .async_master_for(name, Some(&master))
            .await
    }

    /// After an error the connection is dropped, so that the next one asks the sentinels again.
    async fn ask<T>(&self, work: impl AsyncFnOnce(MultiplexedConnection) -> RedisResult<T>) -> Result<T> {
        let answer = async { work(self.connection().await?).await }.await;
        if answer.is_err() {
            *self.connection.lock().await = None;
        }
        answer.context(&self.server)
    }

    async fn connection(&self) -> RedisResult<MultiplexedConnection> {
        let mut known = self.connection.lock().await;
        if let Some(connection) = &*known {
            return Ok(connection.clone());
        }
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(TIMEOUT).set_response_timeout(TIMEOUT);
        Ok(known
            .insert(self.client().await?.get_multiplexed_async_connection_with_config(&config).await?)
            .clone())
    }

    async fn invoke(&self, round: &Round<'_>, mut connection: MultiplexedConnection) -> RedisResult<Vec<u8>> {
        let (mut call, mut count) = (self.script.prepare_invoke(), 0);
        call.arg(round.holder).arg(round.keep.as_millis() as u64).arg(round.lease.as_millis().max(1) as u64);
        let kinds = [&round.finished, &round.released, &round.renewed, &round.wanted];
        for keys in &kinds[..3] {
            count += keys.len();
            call.arg(count);
        }
        for key in kinds.into_iter().flatten() {
            let mut name = String::from(PREFIX);
            BASE64_URL_SAFE_NO_PAD.encode_string(key, &mut name);
            call.key(name);
        }
        call.arg(round.previous).invoke_async(&mut connection).await
    }
}

/// None if it evicts nothing, or keeps its settings to itself.
async fn eviction_policy(mut connection: MultiplexedConnection) -> RedisResult<Option<String>> {
    let memory: redis::InfoDict = match redis::cmd("INFO").arg("memory").query_async(&mut connection).await {
        Err(error) if matches!(error.code(), Some("NOPERM" | "ERR")) => return Ok(None),
        answer => answer?,
    };
    let has_limit = memory.get::<u64>("maxmemory") != Some(0);
    Ok(memory.get::<String>("maxmemory_policy").filter(|policy| has_limit && policy != "noeviction"))
}

impl Store for Redis {
    fn round<'a>(&'a self, round: &'a Round<'a>) -> BoxFuture<'a, Result<Vec<Verdict>>> {
        async move {
            if !round.wanted.is_empty() {
                self.check().await?;
            }
            let answers = self.ask(async |connection| self.invoke(round, connection).await).await?;
            let verdict = |answer| match answer {
                0 => Verdict::Granted,
                1 => Verdict::Done,
                _ => Verdict::Busy,
            };
            Ok(answers.into_iter().map(verdict).collect())
        }
        .boxed()
    }

    /// Each key has a time to live, so the `volatile-` policies evict them too.
    fn check(&self) -> BoxFuture<'_, Result<()>> {
        async {
            if lock(&self.checked_at).is_some_and(|at| at.elapsed() < CHECK_LASTS) {
                return Ok(());
            }
            if let Some(policy) = self.ask(eviction_policy).await? {
                return Err(Error::failed(format!(
                    "{} has the maxmemory-policy {policy}, so when it is full it would forget claims and records, and \
                     messages would run again; set it to noeviction, or use another store",
                    self.server
                )));
            }
            *lock(&self.checked_at) = Some(Instant::now());
            Ok(())
        }
        .boxed()
    }
}
