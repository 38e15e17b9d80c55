//! The connections to one URL. Plain HTTP goes through hyper alone: reqwest's layers, which TLS still
//! uses, cost as much again for each request.

use std::sync::Mutex;
use std::time::Instant;

use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{HOST, HeaderMap, HeaderValue, RETRY_AFTER};
use hyper::{Method, Request, StatusCode, Uri};
use reqwest::Body;

use crate::config::Url;
use crate::error::{Context, Error, Result};
use crate::http::{self, IDLE_LIFE, MAX_ANSWER_BYTES};
use crate::sync::lock;

pub(super) struct Endpoint {
    pub url: Url,
    /// What the URL adds to each request: its host, and any user and password.
    pub headers: HeaderMap,
    path: Uri,
    secure: Option<reqwest::Client>,
    idle: Mutex<Vec<(SendRequest<Body>, Instant)>>,
}

pub(super) struct Answer {
    pub status: StatusCode,
    pub retry_after: Option<HeaderValue>,
    pub body: Vec<u8>,
}

pub(super) enum Fault {
    Unreachable(Error),
    /// The request may have arrived.
    Broken(Error),
}

fn broken(error: impl Into<crate::error::BoxError>) -> Fault {
    Fault::Broken(Error::foreign(error))
}

impl Endpoint {
    pub fn new(url: &Url) -> Result<Self> {
        let (client, doing) = (http::client(url)?, "cannot use the handler's URL");
        let sample =
            client.post(url.0.clone()).build().map_err(reqwest::Error::without_url).context(doing)?;
        let (whole, mut headers): (Uri, _) =
            (sample.url().as_str().parse().context(doing)?, sample.headers().clone());
        let secure = (url.0.scheme() == "https").then_some(client);
        if let (None, Some(host)) = (&secure, whole.authority()) {
            headers.insert(HOST, host.as_str().parse().context(doing)?);
        }
        let (url, path) =
            (Url(sample.url().clone()), whole.path_and_query().cloned().map(Uri::from).unwrap_or_default());
        Ok(Self { url, headers, path, secure, idle: Mutex::default() })
    }

    /// Stops reading once the answer is longer than [`MAX_ANSWER_BYTES`].
    pub async fn post(&self, headers: HeaderMap, body: Body) -> Result<Answer, Fault> {
        if let Some(client) = &self.secure {
            return Box::pin(self.post_securely(client.post(self.url.0.clone()).headers(headers).body(body)))
                .await;
        }
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
            (Method::POST, self.path.clone(), headers);
        let (connection, mut response) = loop {
            let (mut connection, is_new) = match self.take_idle().await {
                Some(idle) => (idle, false),
                None => (Box::pin(self.connect()).await.map_err(Fault::Unreachable)?, true),
            };
            match connection.try_send_request(request).await {
                Ok(response) => break (connection, response),
                Err(mut error) => match error.take_message() {
                    // The server closed it before anything was written.
                    Some(unsent) if !is_new => request = unsent,
                    _ => return Err(broken(error.into_error())),
                },
            }
        };
        let answer = http::read(response.body_mut(), MAX_ANSWER_BYTES).await.map_err(broken)?;
        if answer.len() <= MAX_ANSWER_BYTES {
            lock(&self.idle).push((connection, Instant::now()));
        }
        Ok(Answer {
            status: response.status(),
            retry_after: response.headers_mut().remove(RETRY_AFTER),
            body: answer,
        })
    }

    async fn take_idle(&self) -> Option<SendRequest<Body>> {
        loop {
            let (mut connection, since) = lock(&self.idle).pop()?;
            if since.elapsed() < IDLE_LIFE && connection.ready().await.is_ok() {
                return Some(connection);
            }
        }
    }

    async fn connect(&self) -> Result<SendRequest<Body>> {
        let stream = http::dial(&self.url.address()).await?;
        stream.set_nodelay(true).context("cannot set a connection up")?;
        let (connection, task) =
            handshake(hyper_util::rt::TokioIo::new(stream)).await.context("cannot set a connection up")?;
        // Its errors reach whoever is waiting on it.
        crate::tasks::spawn(task);
        Ok(connection)
    }

    async fn post_securely(&self, request: reqwest::RequestBuilder) -> Result<Answer, Fault> {
        let exchange = async {
            let response = request.send().await?;
            let (status, retry_after) = (response.status(), response.headers().get(RETRY_AFTER).cloned());
            Ok(Answer {
                status,
                retry_after,
                body: http::read(Body::from(response), MAX_ANSWER_BYTES).await?,
            })
        };
        exchange.await.map_err(reqwest::Error::without_url).map_err(|error| match error.is_connect() {
            true => Fault::Unreachable(
                Error::foreign(error).within(format_args!("cannot connect to {}", self.url.address())),
            ),
            false => broken(error),
        })
    }

    /// So that a service that is stopping has none to wait for.
    pub fn close(&self) {
        lock(&self.idle).clear();
    }
}
