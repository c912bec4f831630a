//! Requests to the hub: redirects, proxies, the token and retries.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{Read, Write};
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Result, bail};
use ureq::{Agent, AgentBuilder, ErrorKind, Proxy, Response};
use url::Url;

use super::variable;

const MAX_REDIRECTS: usize = 10;
const MAX_RETRIES: u32 = 4;
/// The wait before the first retry. Each later one is twice as long.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// The hub's rate limit starts anew every five minutes.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_HEAD_TIMEOUT_SECONDS: u32 = 10;
const DEFAULT_READ_TIMEOUT_SECONDS: u32 = 60;

/// A failure that another attempt may not meet.
#[derive(Debug)]
pub struct Transient {
    cause: String,
    retry_after: Option<Duration>,
}

impl Transient {
    pub fn new(cause: impl ToString) -> Self {
        Self { cause: cause.to_string(), retry_after: None }
    }
}

impl fmt::Display for Transient {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.cause)
    }
}

impl std::error::Error for Transient {}

/// Repeats `attempt` while it fails with [`Transient`].
pub fn with_retries<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for retry in 0..MAX_RETRIES {
        let outcome = attempt();
        let Some(failure) = outcome.as_ref().err().and_then(|error| error.downcast_ref::<Transient>()) else {
            return outcome;
        };
        thread::sleep(failure.retry_after.unwrap_or(FIRST_WAIT * (1 << retry)).min(MAX_RETRY_AFTER));
    }
    attempt()
}

/// Unlike `io::copy`, it tells a broken connection from a full disk.
pub fn copy_body(response: Response, out: &mut impl Write) -> Result<u64> {
    let mut body = response.into_reader();
    let mut buffer = vec![0; 1 << 16];
    let mut n_bytes = 0;
    loop {
        let len = body.read(&mut buffer).map_err(Transient::new)?;
        if len == 0 {
            return Ok(n_bytes);
        }
        out.write_all(&buffer[..len]).context("cannot write to the cache")?;
        n_bytes += len as u64;
    }
}

/// Whether a list in the form of `NO_PROXY` names the URL's host, with or without its port, or a domain above it.
fn is_exempt(url: &Url, no_proxy: &str) -> bool {
    let host = url.host_str().unwrap_or_default();
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or(0));
    no_proxy.to_lowercase().split(',').any(|entry| {
        let entry = entry.trim();
        let domain = entry.trim_start_matches(['*', '.']);
        let is_named = |name: &str| name == domain || name.ends_with(&format!(".{domain}"));
        entry == "*"
            || !domain.is_empty() && [host, host.trim_matches(['[', ']']), &with_port].into_iter().any(is_named)
    })
}

fn proxy_for(url: &Url) -> Option<String> {
    let in_either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    if in_either_case("no_proxy").is_some_and(|list| is_exempt(url, &list)) {
        return None;
    }
    in_either_case(&format!("{}_proxy", url.scheme())).or_else(|| in_either_case("all_proxy"))
}

fn timeout(name: &str, default_seconds: u32) -> Duration {
    let seconds = variable(name).and_then(|seconds| seconds.parse().ok()).filter(|&seconds| seconds > 0);
    Duration::from_secs(seconds.unwrap_or(default_seconds).into())
}

fn new_agent(proxy: Option<&str>) -> Result<Agent> {
    let mut agent = AgentBuilder::new()
        .user_agent(concat!("guanaco/", env!("CARGO_PKG_VERSION")))
        .redirects(0)
        .timeout_connect(CONNECT_TIMEOUT)
        .timeout_read(timeout("HF_HUB_DOWNLOAD_TIMEOUT", DEFAULT_READ_TIMEOUT_SECONDS));
    if let Some(proxy) = proxy {
        agent = agent.proxy(Proxy::new(proxy).context("the proxy's address is not valid")?);
    }
    #[cfg(any(windows, target_vendor = "apple"))]
    let agent = agent.tls_connector(std::sync::Arc::new(ureq::native_tls::TlsConnector::new()?));
    Ok(agent.build())
}

pub struct Client {
    endpoint: Url,
    token: Option<String>,
    /// By their proxies.
    agents: RefCell<HashMap<Option<String>, Agent>>,
}

impl Client {
    pub fn new(token: Option<String>) -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = Url::parse(&endpoint).with_context(|| format!("HF_ENDPOINT '{endpoint}' is not a URL"))?;
        Ok(Self { endpoint, token, agents: RefCell::default() })
    }

    pub fn endpoint(&self) -> &str {
        self.endpoint.as_str().trim_end_matches('/')
    }

    fn agent_for(&self, url: &Url) -> Result<Agent> {
        let proxy = proxy_for(url);
        if let Some(agent) = self.agents.borrow().get(&proxy) {
            return Ok(agent.clone());
        }
        let agent = new_agent(proxy.as_deref())?;
        self.agents.borrow_mut().insert(proxy, agent.clone());
        Ok(agent)
    }

    /// One request. A redirect and a 404 are responses, and any other failure is an error.
    fn send(&self, method: &str, url: &Url, from_byte: Option<u64>) -> Result<Response> {
        let mut request = self.agent_for(url)?.request_url(method, url).set("Accept-Encoding", "identity");
        // The hosts that store the files must not see the token.
        if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.endpoint.origin()) {
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        if method == "HEAD" {
            request = request.timeout(timeout("HF_HUB_ETAG_TIMEOUT", DEFAULT_HEAD_TIMEOUT_SECONDS));
        }
        if let Some(start) = from_byte {
            request = request.set("Range", &format!("bytes={start}-"));
        }
        match request.call() {
            Ok(response) | Err(ureq::Error::Status(404, response)) => Ok(response),
            Err(ureq::Error::Status(401 | 403, _)) => bail!("the hub has no such model, or wants a token in HF_TOKEN"),
            Err(ureq::Error::Status(status @ (408 | 429 | 500..), response)) => bail!(Transient {
                cause: format!("the hub answers {status}"),
                retry_after: response.header("retry-after").and_then(|it| it.parse().ok()).map(Duration::from_secs),
            }),
            Err(ureq::Error::Status(status, _)) => bail!("the hub answers {status}"),
            Err(error) => match error.kind() {
                ErrorKind::Dns | ErrorKind::ConnectionFailed | ErrorKind::Io | ErrorKind::ProxyConnect => {
                    bail!(Transient::new(error))
                }
                // The error would quote the token.
                ErrorKind::BadHeader if self.token.is_some() => bail!("a header is not valid; check HF_TOKEN"),
                _ => bail!("{error}"),
            },
        }
    }

    /// Follows redirects, up to one that `is_enough`. Returns all the responses.
    pub fn follow(
        &self,
        method: &str,
        url: &str,
        from_byte: Option<u64>,
        is_enough: impl Fn(&Response) -> bool,
    ) -> Result<Vec<Response>> {
        let mut url = Url::parse(url)?;
        let mut responses = Vec::new();
        while responses.len() <= MAX_REDIRECTS {
            let response = self.send(method, &url, from_byte)?;
            if !(300..400).contains(&response.status()) || is_enough(&response) {
                responses.push(response);
                return Ok(responses);
            }
            url = url.join(response.header("location").context("a redirect leads nowhere")?)?;
            responses.push(response);
        }
        bail!("there are more than {MAX_REDIRECTS} redirects")
    }

    pub fn get(&self, url: &str, from_byte: Option<u64>) -> Result<Response> {
        let last = self.follow("GET", url, from_byte, |_| false)?.pop();
        last.filter(|response| response.status() != 404).context("the hub answers 404")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_names_hosts_and_domains() {
        let url = Url::parse("https://cdn.hub.example/file").unwrap();
        for list in ["*", "hub.example", ".hub.example", "*.HUB.example", "other, cdn.hub.example:443"] {
            assert!(is_exempt(&url, list), "{list}");
        }
        for list in ["", ",", "b.example", "cdn.hub.example:80", "cdn"] {
            assert!(!is_exempt(&url, list), "{list}");
        }
    }
}
