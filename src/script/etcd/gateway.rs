//! etcd's JSON gateway, which every server from version 3.4 on has at its client port.

use data_encoding::BASE64;
use serde::Deserialize;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use ureq::tls::{self, Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};
use ureq::{Agent, BodyReader};

const LONGEST_ANSWER: u64 = 128 << 20;
/// A watch on a connection that has silently died ends after this.
const LONGEST_WATCH: Duration = Duration::from_secs(600);
const SYSTEM_ROOTS: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

#[derive(Clone)]
pub struct Endpoints(Vec<String>);

pub fn endpoints(text: &str) -> Result<Endpoints, String> {
    let one = |text: &str| {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        let (scheme, rest) = (scheme.to_ascii_lowercase(), rest.trim_end_matches('/'));
        let place =
            rest.parse::<ureq::http::uri::Authority>().ok().filter(|it| !it.host().is_empty() && !rest.contains('@'));
        let place =
            place.filter(|it| ["http", "https"].contains(&&*scheme) && (it.port().is_some() || it.host() == rest));
        let place = place.ok_or("write it like etcd1:2379 or https://etcd1:2379, with commas between several")?;
        Ok(format!("{scheme}://{}:{}", place.host(), place.port_u16().unwrap_or(2379)))
    };
    text.split(',').map(one).collect::<Result<_, String>>().map(Endpoints)
}

/// Numbers of 64 bits come as strings, and what is zero is left out.
pub fn number(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).or(value.as_i64()).unwrap_or(0)
}

pub fn encode(text: &str) -> String {
    BASE64.encode(text.as_bytes())
}

pub fn decode(value: &Value) -> Option<String> {
    String::from_utf8(BASE64.decode(value.as_str()?.as_bytes()).ok()?).ok()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(format!("ETCDCTL_{name}")).ok().filter(|value| !value.is_empty())
}

fn certificates(file: &str) -> Result<Vec<Certificate<'static>>, String> {
    let bytes = std::fs::read(file).map_err(|error| format!("cannot read {file}: {error}"))?;
    let certificate = |item| if let Ok(PemItem::Certificate(it)) = item { Some(it) } else { None };
    let all: Vec<_> = tls::parse_pem(&bytes).filter_map(certificate).collect();
    if all.is_empty() { Err(format!("{file} has no certificate; give a file in PEM format")) } else { Ok(all) }
}

fn tls() -> Result<TlsConfig, String> {
    let system = || SYSTEM_ROOTS.into_iter().find_map(|file| certificates(file).ok()).unwrap_or_default();
    let roots = variable("CACERT").map(|file| certificates(&file)).transpose()?.unwrap_or_else(system);
    #[expect(deprecated, reason = "its successor takes minutes to build, and is several megabytes")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let client = match (variable("CERT"), variable("KEY")) {
        (Some(chain), Some(file)) => {
            let key = std::fs::read(&file).map_err(|error| format!("cannot read {file}: {error}"))?;
            let key =
                PrivateKey::from_pem(&key).map_err(|_| format!("{file} has no key; give a file in PEM format"))?;
            Some(ClientCert::new_with_certs(&certificates(&chain)?, key))
        }
        (None, None) => None,
        _ => return Err("ETCDCTL_CERT and ETCDCTL_KEY go together; set both".into()),
    };
    let config = TlsConfig::builder().root_certs(RootCerts::new_with_certs(&roots)).client_cert(client);
    Ok(config.unversioned_rustls_crypto_provider(provider).build())
}

pub struct Gateway {
    agent: Agent,
    endpoints: Vec<String>,
    patience: Duration,
    /// The endpoint in use, and the token that it gave.
    session: Mutex<(usize, Option<String>)>,
}

/// The answers to one request.
pub struct Answers(BufReader<BodyReader<'static>>);

#[derive(Deserialize)]
struct Complaint {
    message: String,
}

impl Answers {
    pub fn next(&mut self) -> Result<Value, String> {
        let mut line = Vec::new();
        (&mut self.0).take(LONGEST_ANSWER).read_until(b'\n', &mut line).map_err(|error| error.to_string())?;
        let mut answer: Value = serde_json::from_slice(&line).map_err(|_| match &line[..] {
            [] => "it closed the connection".into(),
            _ => format!("it answered {:?}", String::from_utf8_lossy(line[..line.len().min(200)].trim_ascii())),
        })?;
        match Complaint::deserialize(&answer).or_else(|_| Complaint::deserialize(&answer["error"])) {
            Ok(Complaint { message }) => Err(message),
            // A stream wraps each.
            Err(_) => Ok(answer.get_mut("result").map(Value::take).unwrap_or(answer)),
        }
    }
}

impl Gateway {
    pub fn new(Endpoints(endpoints): Endpoints, patience: Duration) -> Result<Gateway, String> {
        let mut config = Agent::config_builder().http_status_as_error(false).proxy(None).max_redirects(0);
        if endpoints.iter().any(|endpoint| endpoint.starts_with("https")) {
            config = config.tls_config(tls()?);
        }
        let config =
            config.input_buffer_size(16 << 10).output_buffer_size(16 << 10).max_idle_age(Duration::from_secs(60));
        Ok(Gateway { agent: config.build().into(), endpoints, patience, session: Mutex::default() })
    }

    fn session(&self) -> std::sync::MutexGuard<'_, (usize, Option<String>)> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn count(&self) -> usize {
        self.endpoints.len()
    }

    /// What it may take to try each endpoint, with this pause after each.
    pub fn longest_round(&self, pause: Duration) -> Duration {
        self.endpoints.iter().map(|_| self.patience + pause).sum()
    }

    pub fn endpoint(&self) -> &str {
        &self.endpoints[self.session().0]
    }

    pub fn try_another(&self) {
        let mut session = self.session();
        *session = ((session.0 + 1) % self.count(), None);
    }

    fn post(&self, method: &str, request: &Value, token: Option<&str>, lasts: Duration) -> Result<Answers, String> {
        // A server that is cut off from its cluster would otherwise answer with what it last knew.
        let mut post =
            self.agent.post(format!("{}/v3/{method}", self.endpoint())).header("Grpc-Metadata-hasleader", "true");
        if let Some(token) = token {
            post = post.header("Authorization", token);
        }
        let post = post.config().timeout_connect(Some(self.patience)).timeout_global(Some(lasts)).build();
        let answer = post.send(request.to_string()).map_err(|error| match error {
            ureq::Error::Io(error) => netweir_server::guests::command::describe(error),
            ureq::Error::Timeout(_) => "it does not answer".into(),
            other => other.to_string(),
        })?;
        Ok(Answers(BufReader::new(answer.into_body().into_reader())))
    }

    fn token(&self) -> Result<Option<String>, String> {
        let Some(user) = variable("USER").filter(|_| self.session().1.is_none()) else {
            return Ok(self.session().1.clone());
        };
        let (name, password) = match variable("PASSWORD") {
            Some(password) => (user, password),
            None => user
                .split_once(':')
                .map(|(name, word)| (name.into(), word.into()))
                .ok_or("write ETCDCTL_USER=NAME:PASSWORD")?,
        };
        let answer = self
            .post("auth/authenticate", &json!({"name": name, "password": password}), None, self.patience)?
            .next()?;
        self.session().1 = answer["token"].as_str().map(String::from);
        Ok(self.session().1.clone())
    }

    pub fn ask(&self, method: &str, request: &Value) -> Result<Value, String> {
        let ask = || {
            let mut answers = self.post(method, request, self.token()?.as_deref(), self.patience)?;
            // The connection is kept only once its body has been read to the end.
            answers.next().inspect(|_| drop(answers.0.fill_buf()))
        };
        // A token runs out.
        ask().or_else(
            |why| if why.contains("auth token") && self.session().1.take().is_some() { ask() } else { Err(why) },
        )
    }

    pub fn watch(&self, request: &Value) -> Result<Answers, String> {
        self.post("watch", &json!({"create_request": request}), self.token()?.as_deref(), LONGEST_WATCH)
    }
}

#[cfg(test)]
mod tests {
    use super::endpoints;

    #[test]
    fn endpoints_are_read_as_etcdctl_reads_them() {
        let all = endpoints("a, HTTPS://b:1/,[::1]:2").map(|it| it.0);
        assert_eq!(all.unwrap(), ["http://a:2379", "https://b:1", "http://[::1]:2"]);
        for text in ["", "a,", "unix://a", "a:port", "a:99999", "http://a/v3", "me:secret@a"] {
            assert!(endpoints(text).is_err(), "{text}");
        }
    }
}
