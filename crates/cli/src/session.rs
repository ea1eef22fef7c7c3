//! One watched job: its recording, its messages and its alert hook. Whatever can block has a thread of its own.

use crate::run::rescue::HOOK_VARIABLE;
use crate::run::{inherited, termination_log};
use crate::stderr::Stderr;
use crate::watching::Options;
use memwarden_judge::record::event::End;
use memwarden_judge::record::finding::{Alert, AlertKind};
use memwarden_judge::{Fact, Outcome, Summary};
use memwarden_views::alert_printer::{AlertPrinter, PREFIX};
use memwarden_views::message::{self, Message};
use memwarden_views::text;
use memwarden_watch::recording::Recorder;
use memwarden_watch::{Ledger, Observer, Sender, Watcher, node_name};
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// How long a job's exit may be held up by a hung disk, and then by a full standard error.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Who started the watcher, and so what they expect to be told.
#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    /// `run` or `attach`: always a recording, and always a verdict.
    Command,
    /// The job itself: a recording only if it names a directory, and a verdict only if there is a cause to tell.
    Callback { warns_of_devices: bool },
}

impl Audience {
    fn wants(self, fact: &Fact) -> bool {
        let (kind, pool) = match fact {
            Fact::Alert(alert) => (alert.kind, &alert.pool),
            Fact::Withdrawal(withdrawal) => (withdrawal.kind, &withdrawal.pool),
            _ => return true,
        };
        !(self == Self::Callback { warns_of_devices: true } && kind == AlertKind::Threshold && pool.is_device())
    }

    fn wants_verdict(self, summary: &Summary) -> bool {
        let has_cause = !summary.causes.is_empty() && summary.outcome != Outcome::Rescued;
        self == Self::Command || summary.outcome == Outcome::OomKilled || has_cause
    }
}

pub struct Session {
    watcher: Watcher,
    stderr: Stderr,
    directory: Arc<OnceLock<String>>,
    audience: Audience,
    quiet: bool,
}

impl Session {
    pub fn start(options: &Options, audience: Audience, watch: memwarden_watch::Options) -> anyhow::Result<Self> {
        let (stderr, directory) = (Stderr::spawn()?, Arc::new(OnceLock::new()));
        let (quiet, options, out, recorded_to) = (options.quiet, options.clone(), stderr.clone(), directory.clone());
        let watcher = Watcher::spawn(watch, move |sender| {
            let metrics = options.metrics.and_then(|address| serve_metrics(address, out.clone(), quiet));
            let warn = |error: &_| {
                out.print(
                    Message::new(format!("warning: {error}; the job runs, watched but unrecorded")).render(PREFIX),
                );
            };
            let records = audience == Audience::Command || options.out.is_some();
            let recorder = records.then(|| Recorder::create(options.out.as_deref(), &node_name()));
            let recorder = recorder.and_then(|recorder| recorder.inspect_err(warn).ok());
            recorder.iter().for_each(|recorder| _ = recorded_to.set(recorder.directory().display().to_string()));

            let mut printer = AlertPrinter::default();
            let mut observers: Vec<Observer> = vec![Box::new(move |event, summary| {
                if matches!(event.fact, Fact::ProgressBar {}) {
                    out.expect_progress_bar();
                }
                let is_failure = matches!(&event.fact, Fact::Note(note) if note.starts_with("cannot record"));
                let is_wanted = (!quiet || is_failure) && audience.wants(&event.fact);
                printer.render(event, summary).filter(|_| is_wanted).into_iter().for_each(|text| out.print(text));
            })];
            observers.extend(options.on_alert.map(|command| alert_hook(command, sender.clone())));
            observers.extend(metrics);
            // A callback sees one training, and not how its container ends.
            observers.extend(termination_log::observer().filter(|_| audience == Audience::Command));
            Ledger::new(recorder, observers)
        })?;
        Ok(Self { watcher, stderr, directory, audience, quiet })
    }

    pub fn sender(&self) -> &Sender {
        self.watcher.sender()
    }

    pub fn notice_exit(&self) {
        self.watcher.sender().scan();
    }

    pub fn finish(self, end: End) -> Option<Summary> {
        let summary = self.watcher.finish(end, TIMEOUT);
        match &summary {
            Some(summary) if self.quiet || !self.audience.wants_verdict(summary) => {}
            Some(summary) => self.stderr.print(text::verdict(summary, self.directory.get().map(String::as_str))),
            None => self.stderr.print(
                "memwarden: warning: the watcher failed, so there is no verdict; the exit status is the job's\n".into(),
            ),
        }
        self.stderr.flush(TIMEOUT);
        summary
    }
}

fn serve_metrics(address: String, stderr: Stderr, quiet: bool) -> Option<Observer> {
    crate::metrics::serve(address.clone(), move |bound| {
        let text = match bound {
            Ok(_) if quiet => return,
            Ok(bound) => format!("metrics are at http://{bound}/metrics"),
            Err(error) => format!("warning: cannot serve metrics at {address}: {error}; the job goes on"),
        };
        stderr.print(Message::new(text).render(PREFIX));
    })
}

/// The hook is never waited for: the supervisor reaps it like any orphan, and it may outlive the job.
fn alert_hook(command: String, sender: Sender) -> Observer {
    Box::new(move |event, summary| {
        if let Fact::Alert(alert) = &event.fact {
            match start_hook(&command, alert, summary) {
                Ok(pid) => sender.exclude(pid),
                Err(error) => sender.tell(Fact::Note(format!("the --on-alert command could not be run: {error}"))),
            }
        }
    })
}

fn start_hook(command: &str, alert: &Alert, summary: &Summary) -> std::io::Result<u32> {
    let mut json = serde_json::to_value(alert)?;
    json["message"] = message::alert_headline(alert, summary).into();
    json["node"] = summary.node.as_str().into();
    // The alert fits in a pipe's buffer, so writing it can't block.
    let (input, mut feed) = std::io::pipe()?;
    writeln!(feed, "{json}")?;
    let mut shell = Command::new("/bin/sh");
    shell.env(HOOK_VARIABLE, "1");
    shell.args(["-c", command]).stdin(input).stdout(Stdio::from(std::io::stderr()));
    inherited::pass_on_signals(&mut shell);
    Ok(shell.spawn()?.id())
}
