//! A server never ends by itself. If it has OpenAI's API, `fit` sends it worst-case requests, then ends the rehearsal.

use super::contain::tracing::Ports;
use memwarden_fit::finding::{Finding, Served};
use memwarden_judge::common::size::format_count;
use serde_json::{Value, json};
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::time::Duration;

const POLL: Duration = Duration::from_millis(200);
/// A server may accept a connection long before it answers.
const PROBE_TIMEOUT_S: u64 = 5;
/// These defaults are for a server that does not report its own limits.
const DEFAULT_LENGTH: u64 = 8192;
const DEFAULT_REQUESTS: u64 = 32;
/// Each request takes a thread and a connection.
const MAX_REQUESTS: u64 = 256;
/// Each request generates this many tokens, which is enough for the requests of a batch to overlap.
const NEW_TOKENS: u64 = 8;
/// A template and special tokens take up to this much of a prompt's length.
const TEMPLATE_TOKENS: u64 = 64;
const SHORT_PROMPT: u64 = 32;
const UNAVAILABLE: i32 = 503;
const ENDPOINTS: [&str; 3] = ["completions", "chat/completions", "embeddings"];
const KEY_VARIABLES: [&str; 2] = ["VLLM_API_KEY", "OPENAI_API_KEY"];

struct Server {
    port: u16,
    key: String,
}

impl Server {
    fn request(&self, method: minreq::Method, path: &str) -> minreq::Request {
        minreq::Request::new(method, format!("http://127.0.0.1:{}/v1/{path}", self.port))
            .with_header("Authorization", format!("Bearer {}", self.key))
            .with_header("Content-Type", "application/json")
            .with_max_redirects(0)
    }

    /// Returns the first model that the server lists, or `None` if it lists none yet.
    fn model(&self) -> Option<Value> {
        let reply = self.request(minreq::Method::Get, "models").with_timeout(PROBE_TIMEOUT_S).send().ok()?;
        let models: Value = serde_json::from_slice(reply.as_bytes()).ok()?;
        models.pointer("/data/0").filter(|it| reply.status_code == 200 && it["id"].is_string()).cloned()
    }

    /// Gives the reply's status. Each prompt starts with its own number, so that none shares another's cache.
    fn send(&self, endpoint: &str, model: &Value, tokens: u64, number: u64) -> i32 {
        let text = format!("{number}{}", " a".repeat(tokens as usize));
        let mut body = json!({"model": model["id"], "max_tokens": NEW_TOKENS, "temperature": 0.7, "top_p": 0.9});
        match endpoint {
            "completions" => body["prompt"] = text.into(),
            "embeddings" => body = json!({"model": model["id"], "input": text}),
            _ => body["messages"] = json!([{"role": "user", "content": text}]),
        }
        self.request(minreq::Method::Post, endpoint).with_body(body.to_string()).send().map_or(0, |it| it.status_code)
    }

    /// Sends the longest prompt and then a full batch. Returns a description of the requests that were answered.
    fn load(&self, model: &Value, requests: u64) -> Result<Vec<String>, String> {
        let failed = |what: &str, status| match status {
            0 => format!("the server gave no answer to {what}; see its output above"),
            _ => format!("the server answered {what} with status {status}; see its output above"),
        };
        let statuses = ENDPOINTS.iter().map(|it| (*it, self.send(it, model, 1, 0)));
        let mut statuses = statuses.skip_while(|it| (400..500).contains(&it.1) || it.1 == 501);
        let (endpoint, status) = statuses.next().unwrap_or((ENDPOINTS[0], 404));
        (status == 200).then_some(()).ok_or_else(|| failed("a short request", status))?;

        let limit = model["max_model_len"].as_u64();
        let mut length = limit.unwrap_or(DEFAULT_LENGTH).saturating_sub(NEW_TOKENS + TEMPLATE_TOKENS);
        loop {
            match self.send(endpoint, model, length, 1) {
                200 => break,
                400..500 if length > 0 => length = length * 3 / 4,
                status => return Err(failed("its longest prompt", status)),
            }
        }
        let short = SHORT_PROMPT.min(length);
        let failure = std::thread::scope(|scope| {
            let all: Vec<_> =
                (0..requests).map(|it| scope.spawn(move || self.send(endpoint, model, short, it + 2))).collect();
            all.into_iter().map(|it| it.join().unwrap_or(0)).find(|status| ![200, 429].contains(status))
        });
        failure.map_or(Ok(()), |status| Err(failed("a full batch", status)))?;
        let unknown = if limit.is_none() { " (the server names no limit)" } else { "" };
        Ok(vec![format!("a prompt of {} words{unknown}", format_count(length)), format!("{requests} requests at once")])
    }
}

fn api_key(command: &[String]) -> String {
    let words: Vec<_> = command.iter().flat_map(|word| word.splitn(2, '=')).collect();
    let given = words.windows(2).find(|pair| pair[0].replace('_', "-") == "--api-key").map(|pair| pair[1].to_owned());
    given.or_else(|| KEY_VARIABLES.iter().find_map(|it| std::env::var(it).ok())).unwrap_or_else(|| "none".to_owned())
}

/// Follows the findings until a server has been tried or the job has ended. `job` is the command's own process.
pub fn try_any(
    directory: &Path,
    command: &[String],
    job: u32,
    real: &Ports,
    has_ended: impl Fn() -> bool,
) -> std::io::Result<()> {
    let path = directory.join("findings");
    let (mut findings, mut line) = (BufReader::new(File::open(&path)?), String::new());
    let (mut pythons, mut ports, mut requests) = (Vec::new(), Vec::new(), None);
    while !has_ended() {
        while findings.read_line(&mut line)? > 0 && line.ends_with('\n') {
            match serde_json::from_str::<(u32, Finding)>(&std::mem::take(&mut line))? {
                (pid, Finding::Started(_)) => pythons.push(pid),
                (pid, Finding::Listening(port)) => ports.push((pid, port)),
                (_, Finding::Engine(engine)) => requests = engine.max_requests,
                _ => {}
            }
        }
        // A server that a script has started for its own use is left to that script.
        let first = pythons.iter().find(|pid| Path::new(&format!("/proc/{pid}")).exists());
        for (pid, port) in ports.iter().filter(|(pid, _)| Some(pid) == first) {
            let server = Server { port: real.real(*port).unwrap_or(*port), key: api_key(command) };
            // SGLang lists its model while it is still warming up.
            let Some(model) = server.model().filter(|it| server.send(ENDPOINTS[0], it, 1, 0) != UNAVAILABLE) else {
                continue;
            };
            let finding = match server.load(&model, requests.unwrap_or(DEFAULT_REQUESTS).min(MAX_REQUESTS)) {
                Ok(requests) => json!({"served": Served { requests, is_command: *pid == job }}),
                Err(reason) => json!({"cannot_tell": reason}),
            };
            return File::options()
                .append(true)
                .open(&path)?
                .write_all(format!("{}\n", json!([pid, finding])).as_bytes());
        }
        std::thread::sleep(POLL);
    }
    Ok(())
}
