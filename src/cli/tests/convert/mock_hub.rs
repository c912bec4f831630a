//! A hub on the loopback interface that has one model, `owner/tiny`.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::{Value as Json, json};

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Clone)]
pub enum Fault {
    /// An answer with no body and none of the hub's own headers.
    Status(u16),
    /// Half of the body is sent, and the connection is closed.
    Cut,
    /// Half of the body is sent, and then nothing.
    Stall,
    IgnoreRange,
    /// To the same path on another server.
    Redirect(String),
}

pub struct Request {
    pub method: String,
    pub path: String,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
}

#[derive(Default)]
pub struct State {
    /// The commit and the files of each branch.
    branches: HashMap<String, (String, Files)>,
    /// Each is met once, by a request with this method and this end of its path.
    pub faults: Vec<(&'static str, &'static str, Fault)>,
    pub has_no_listings: bool,
    pub requests: Vec<Request>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

pub fn digest(contents: impl std::hash::Hash) -> String {
    format!("{:040x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(contents))
}

impl MockHub {
    pub fn new(files: &Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        hub.push("main", files);
        let state = hub.state.clone();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let state = state.clone();
                thread::spawn(move || serve(stream?, &state));
            }
        });
        hub
    }

    /// Returns the commit.
    pub fn push(&self, branch: &str, files: &Files) -> String {
        self.state().branches.insert(branch.replace('/', "%2F"), (digest(files), files.clone()));
        digest(files)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The `Range` header, or "", of each download of a file so far.
    pub fn downloads(&self, name: &str) -> Vec<String> {
        let state = self.state();
        let downloads = state.requests.iter().filter(|request| request.method == "GET" && request.path.ends_with(name));
        downloads.map(|request| request.headers.get("range").cloned().unwrap_or_default()).collect()
    }
}

struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
}

impl Response {
    fn empty(status: u16, headers: String) -> Self {
        Self { status, headers, body: Vec::new() }
    }
}

impl State {
    fn revision(&self, name: &str) -> Option<&(String, Files)> {
        self.branches.get(name).or(self.branches.values().find(|(commit, _)| commit == name))
    }

    fn listing(&self, path: &str) -> Option<Response> {
        let commit = path.split_once("/api/models/owner/tiny/tree/")?.1.split('?').next()?;
        let (_, files) = self.revision(commit).filter(|_| !self.has_no_listings)?;
        let entry = |(path, bytes): (_, &Vec<u8>)| {
            let size = bytes.len();
            json!({"type": "file", "path": path, "size": size, "oid": digest(bytes)})
        };
        let body = Json::from_iter(files.iter().map(entry)).to_string().into();
        Some(Response { status: 200, headers: String::new(), body })
    }

    fn file(&self, path: &str, range: Option<&String>) -> Option<Response> {
        let (revision, name) = path.split_once("/owner/tiny/resolve/")?.1.split_once('/')?;
        let (commit, files) = self.revision(revision)?;
        let mut headers = format!("X-Repo-Commit: {commit}\r\n");
        let Some(bytes) = files.get(name) else {
            return Some(Response::empty(404, headers + "X-Error-Code: EntryNotFound\r\n"));
        };
        headers += &format!("ETag: \"{}\"\r\n", digest(bytes));
        let Some(range) = range else { return Some(Response { status: 200, headers, body: bytes.clone() }) };
        let start: usize = range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()?;
        headers += &format!("Content-Range: bytes {start}-{}/{}\r\n", bytes.len() - 1, bytes.len());
        Some(Response { status: 206, headers, body: bytes[start..].to_vec() })
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(str::to_owned);
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()));
    Some(Request { method: words.next()?, path: words.next()?, headers: lines.filter_map(header).collect() })
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let Some(request) = read_request(&stream) else { return Ok(()) };
    let mut state = state.lock().unwrap();
    let due = state.faults.iter().position(|(method, end, _)| request.method == *method && request.path.ends_with(end));
    let fault = due.map(|at| state.faults.remove(at).2);
    let range = request.headers.get("range").filter(|_| !matches!(fault, Some(Fault::IgnoreRange)));
    let response = match &fault {
        Some(Fault::Status(status)) => Some(Response::empty(*status, "Retry-After: 0\r\n".into())),
        Some(Fault::Redirect(server)) => Some(Response::empty(302, format!("Location: {server}{}\r\n", request.path))),
        _ => state.listing(&request.path).or(state.file(&request.path, range)),
    };
    let Response { status, headers, body } = response.unwrap_or(Response::empty(404, String::new()));
    let n_sent = match fault {
        _ if request.method == "HEAD" => 0,
        Some(Fault::Cut | Fault::Stall) => body.len() / 2,
        _ => body.len(),
    };
    state.requests.push(request);
    drop(state);

    let head = format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n", body.len());
    stream.write_all(&[head.as_bytes(), &body[..n_sent]].concat())?;
    if let Some(Fault::Stall) = fault {
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}
