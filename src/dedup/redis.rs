//! Claims and records in Redis: one string for each key, which holds its holder or `done`.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Script};
use tokio::sync::Mutex;

use super::{LEASE, Round, Store, Verdict};
use crate::config::Locator;
use crate::error::{Context, Result};

/// The number is the format's version.
const PREFIX: &str = "mqrun:1:";
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(4));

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
    server: Locator,
    client: Client,
    script: Script,
    connection: Mutex<Option<MultiplexedConnection>>,
}

impl Redis {
    pub fn new(server: &Locator) -> Result<Self> {
        // The error says only that the program has chosen a provider already.
        drop(rustls::crypto::aws_lc_rs::default_provider().install_default());
        let client = Client::open(server.0.as_str()).context(server)?;
        Ok(Self { server: server.clone(), client, script: Script::new(ROUND), connection: Mutex::default() })
    }

    async fn invoke(&self, round: &Round<'_>) -> redis::RedisResult<Vec<u8>> {
        let mut connection = {
            let mut known = self.connection.lock().await;
            let config =
                AsyncConnectionConfig::new().set_connection_timeout(TIMEOUT).set_response_timeout(TIMEOUT);
            match &*known {
                Some(connection) => connection.clone(),
                None => known
                    .insert(self.client.get_multiplexed_async_connection_with_config(&config).await?)
                    .clone(),
            }
        };
        let (mut call, mut count) = (self.script.prepare_invoke(), 0);
        call.arg(round.holder).arg(round.keep.as_millis() as u64).arg(LEASE.as_millis() as u64);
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

impl Store for Redis {
    fn round<'a>(&'a self, round: &'a Round<'a>) -> BoxFuture<'a, Result<Vec<Verdict>>> {
        async move {
            let answers = self.invoke(round).await;
            if answers.is_err() {
                *self.connection.lock().await = None;
            }
            let verdict = |answer| match answer {
                0 => Verdict::Granted,
                1 => Verdict::Done,
                _ => Verdict::Busy,
            };
            Ok(answers.context(&self.server)?.into_iter().map(verdict).collect())
        }
        .boxed()
    }
}
