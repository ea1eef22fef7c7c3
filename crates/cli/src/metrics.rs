//! Serving `--metrics`. The sampling thread only swaps in a finished text; another thread serves the clients.
//!
//! This is a `poll` loop because the supervisor shares the job's memory limit: `tiny_http` keeps a thread and its
//! buffers for every idle connection, with no bound or timeout.

use memwarden_judge::Fact;
use memwarden_judge::record::evidence::Snapshot;
use memwarden_views::metrics::{CONTENT_TYPE, render};
use memwarden_watch::Observer;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A new client replaces the oldest, so idle clients can't keep a scrape waiting.
const MAX_CLIENTS: usize = 32;
/// Prometheus's own default for a scrape.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// What common servers allow for a request's head.
const MAX_REQUEST_BYTES: usize = 8192;
/// As Apache allows; a scrape behind proxies has a dozen.
const MAX_HEADERS: usize = 100;
/// After a failed `accept`, as when out of descriptors, the listener stays readable and must not be spun on.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

type Latest = Arc<Mutex<Arc<str>>>;

/// Starts serving. `announce` hears where, or why not; the job goes on either way.
pub fn serve(address: String, announce: impl FnOnce(std::io::Result<SocketAddr>) + Send + 'static) -> Option<Observer> {
    let latest = Latest::default();
    let served = latest.clone();
    let work = move || {
        let listener = TcpListener::bind(&address).and_then(|it| it.set_nonblocking(true).map(|()| it));
        match listener {
            Ok(listener) => {
                announce(listener.local_addr());
                listen(&listener, &served);
            }
            Err(error) => announce(Err(error)),
        }
    };
    std::thread::Builder::new().name("memwarden-metrics".into()).spawn(work).ok()?;
    let (mut snapshot, mut kills) = (Snapshot::default(), 0);
    Some(Box::new(move |event, summary| {
        match &event.fact {
            Fact::Snapshot(new) => snapshot.clone_from(new),
            Fact::OomKill(kill) => kills += u64::from(kill.of_job),
            Fact::Process(_) | Fact::Paused { .. } | Fact::Census(_) | Fact::Trace(_) | Fact::StartingUp { .. } => {
                return;
            }
            _ => {}
        }
        let text = render(summary, &snapshot, kills).into();
        // The other side holds the lock only to copy a pointer.
        if let Ok(mut latest) = latest.lock() {
            *latest = text;
        }
    }))
}

struct Client {
    stream: TcpStream,
    connected_at: Instant,
    request: Vec<u8>,
    /// What is still to be sent, once the request is whole.
    reply: Option<Vec<u8>>,
}

impl Client {
    /// Does what can be done without waiting, and says whether there is more.
    fn advance(&mut self, latest: &Latest) -> std::io::Result<bool> {
        while self.reply.is_none() {
            let mut piece = [0; 1024];
            let length = self.stream.read(&mut piece)?;
            self.request.extend(&piece[..length]);
            self.reply = reply(&self.request, latest);
            if self.reply.is_none() && (length == 0 || self.request.len() > MAX_REQUEST_BYTES) {
                return Ok(false);
            }
        }
        let reply = self.reply.get_or_insert_default();
        reply.drain(..self.stream.write(reply)?);
        Ok(!reply.is_empty())
    }
}

/// `None` while the request is incomplete.
fn reply(received: &[u8], latest: &Latest) -> Option<Vec<u8>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(received);
    let path = request.path.and_then(|target| target.split('?').next());
    let (status, body): (_, Arc<str>) = match (parsed, request.method, path) {
        (Ok(httparse::Status::Partial), ..) => return None,
        (Err(_), ..) => ("400 Bad Request", "".into()),
        (_, Some("GET" | "HEAD"), Some("/metrics" | "/")) => {
            ("200 OK", latest.lock().map(|it| it.clone()).unwrap_or_default())
        }
        (_, Some("GET" | "HEAD"), _) => ("404 Not Found", "the metrics are at /metrics\n".into()),
        _ => ("405 Method Not Allowed", "".into()),
    };
    let length = body.len();
    let body = if request.method == Some("HEAD") { "" } else { &body };
    let headers = format!("Content-Type: {CONTENT_TYPE}\r\nContent-Length: {length}\r\nConnection: close");
    Some(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").into_bytes())
}

fn listen(listener: &TcpListener, latest: &Latest) -> ! {
    let mut clients: VecDeque<Client> = VecDeque::new();
    loop {
        let wanted = |client: &Client| if client.reply.is_some() { PollFlags::OUT } else { PollFlags::IN };
        let mut sources: Vec<_> = clients.iter().map(|client| PollFd::new(&client.stream, wanted(client))).collect();
        sources.push(PollFd::new(listener, PollFlags::IN));
        let timeout = clients.front().and_then(|_| Timespec::try_from(CLIENT_TIMEOUT).ok());
        let _ = poll(&mut sources, timeout.as_ref());
        match listener.accept().and_then(|(stream, _)| stream.set_nonblocking(true).map(|()| stream)) {
            Ok(stream) => {
                clients.push_back(Client { stream, connected_at: Instant::now(), request: Vec::new(), reply: None })
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => std::thread::sleep(ACCEPT_RETRY_DELAY),
        }
        clients.retain_mut(|client| {
            let more = client.advance(latest).unwrap_or_else(|error| error.kind() == ErrorKind::WouldBlock);
            more && client.connected_at.elapsed() < CLIENT_TIMEOUT
        });
        clients.drain(..clients.len().saturating_sub(MAX_CLIENTS));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_gets_its_status() {
        let latest = Arc::new(Mutex::new("text".into()));
        let reply_to = |request: &str| reply(request.as_bytes(), &latest).map(|it| String::from_utf8(it).unwrap());
        assert_eq!(reply_to("GET /metrics HTTP/1.1\r\nHost: a\r\n"), None);
        for (request, status, body) in [
            ("GET /metrics?a=b HTTP/1.1\r\nHost: a\r\n\r\n", "200", "text"),
            ("GET / HTTP/1.0\n\n", "200", "text"),
            ("HEAD /metrics HTTP/1.1\r\n\r\n", "200", ""),
            ("GET /else HTTP/1.1\r\n\r\n", "404", "the metrics are at /metrics\n"),
            ("POST /metrics HTTP/1.1\r\n\r\n", "405", ""),
            ("\0", "400", ""),
        ] {
            let reply = reply_to(request).unwrap();
            assert_eq!((&reply[9..12], reply.split_once("\r\n\r\n").unwrap().1), (status, body), "{request}");
        }
    }
}
