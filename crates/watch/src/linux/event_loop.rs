//! The watcher's loop: scan, read, listen, and do what the judge says.

use super::agents::Agents;
use super::devices::DeviceMap;
use super::executor::Executor;
use super::node::node_name;
use super::oom_kills::OomKills;
use super::options::{Options, Root};
use super::pools::{self, Observation, Urgency};
use super::processes::Processes;
use super::sender::{Command, Inbox, Sender};
use super::state::State;
use crate::ledger::Ledger;
use crate::recording::masked;
use memwarden_judge::record::event::{End, FORMAT, SpillEvent, Start};
use memwarden_judge::record::rescue::Rescue;
use memwarden_judge::sampling::scanning::ScanSchedule;
use memwarden_judge::sampling::{MIN_READING_INTERVAL_S, SnapshotSchedule};
use memwarden_judge::{Action, Fact, Summary};
use memwarden_sensors::{DeclaredLimit, Tree};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant, SystemTime};

/// An interpreter that has run for this long would have said hello.
const AGENT_CONNECTS_WITHIN_S: f64 = 2.0;
const NO_AGENT: &str = "the agent never connected, so there are no steps or variable names (it can't start in Python \
                        before 3.10, with -I, -E or -S, or as another user); if a shell script starts the job, \
                        `pip install memwarden` in the job's environment";

/// The parts of the watcher that can fail without stopping the others. Each pool can too.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Pools,
    Processes,
    Kills,
    Agents,
    Decisions,
}

impl Part {
    fn work(self) -> &'static str {
        match self {
            Self::Pools => "recording the pools",
            Self::Processes => "reading the job's processes",
            Self::Kills => "looking for OOM kills",
            Self::Agents => "listening to the agent",
            Self::Decisions => "looking for causes and acting before a limit",
        }
    }
}

pub struct EventLoop {
    started: Instant,
    state: State,
    agents: Agents,
    kills: OomKills,
    executor: Executor,
    scans: ScanSchedule,
    snapshots: SnapshotSchedule,
    broken: Vec<Part>,
}

impl EventLoop {
    pub fn new(options: Options, kills: OomKills, mut ledger: Ledger, sender: &Sender) -> Self {
        let Options { root, started, command, limit, ray_threshold, threshold, diagnose, rescue, spill, link, host } =
            options;
        let start = Start {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: node_name(),
            unix_time: SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .saturating_sub(started.elapsed())
                .as_secs_f64(),
            command: masked(&command),
            threshold,
            diagnose,
            rescue: rescue.is_some(),
        };
        ledger.publish(0.0, Fact::Start(start));
        let ready = spill.as_ref().map(|spill| SpillEvent::Ready { directory: spill.directory.display().to_string() });
        ledger.publish_all(0.0, ready.map(Fact::Spill));
        if let Some(bytes) = limit.filter(|bytes| *bytes < DeclaredLimit::MIN_BYTES) {
            let note = format!("a limit of {bytes} bytes is ignored, as no job could run in it; give a unit, as in 8G");
            ledger.note(0.0, note);
        }
        let mut tree = match root {
            Root::Children { excluded } => Tree::below(std::process::id(), &excluded),
            Root::Process(pid) => Tree::from_root(pid),
        };
        // The job's own shell may have started this process, or the job may have adopted it.
        tree.exclude(std::process::id());
        link.iter().for_each(|link| link.remove_abandoned());
        let state = State {
            ledger,
            processes: Processes::new(tree, spill.clone()),
            pools: pools::standard(host, DeclaredLimit::given_or_slurms(limit), ray_threshold, spill, sender.clone()),
            devices: DeviceMap::new(),
            link,
            source_files: Default::default(),
        };
        let (agents, scans, snapshots, broken) = Default::default();
        Self {
            started,
            state,
            agents,
            kills,
            executor: Executor::new(sender.clone(), rescue),
            scans,
            snapshots,
            broken,
        }
    }

    fn now(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    /// Does some work of one part, unless that part has panicked before. The other parts go on without it.
    fn attempt<T: Default>(&mut self, t: f64, part: Part, work: impl FnOnce(&mut Self) -> T) -> T {
        if self.broken.contains(&part) {
            return T::default();
        }
        catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|_| {
            self.broken.push(part);
            self.state.ledger.note(t, format!("memwarden met an error of its own, and has stopped {}", part.work()));
            T::default()
        })
    }

    pub fn run(mut self, inbox: &Inbox) -> Summary {
        let mut next_tick = 0.0;
        loop {
            let [commanded, heard] = self.wait(inbox, next_tick);
            let t = self.now();
            if heard {
                self.attempt(t, Part::Agents, |it| it.agents.listen(t, &mut it.state));
            }
            for command in commanded.then(|| inbox.take()).into_iter().flatten() {
                match command {
                    Command::Publish(fact) => self.publish(t, *fact),
                    Command::Include(pid) => {
                        self.state.processes.tree.include(pid);
                        self.scan(t);
                    }
                    Command::Exclude(pid) => self.state.processes.tree.exclude(pid),
                    Command::Scan if self.scans.allows_one_for_an_exit(t) => self.scan(t),
                    Command::Scan => {}
                    Command::Tick => next_tick = t,
                    Command::Finish(end) => return self.finish(t, end, inbox),
                }
            }
            if t >= next_tick {
                next_tick = t + self.tick(t);
            }
        }
    }

    /// Says whether there are commands, and whether there are messages.
    fn wait(&self, inbox: &Inbox, until: f64) -> [bool; 2] {
        let timeout = Timespec::try_from(Duration::from_secs_f64((until - self.now()).max(0.0))).ok();
        let link = self.state.link.as_ref().filter(|_| !self.broken.contains(&Part::Agents));
        let descriptors = [inbox.fd()].into_iter().chain(link.map(|link| link.socket()));
        let mut sources: Vec<_> = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = poll(&mut sources, timeout.as_ref());
        [0, 1].map(|index| sources.get(index).is_some_and(|source| !source.revents().is_empty()))
    }

    fn publish(&mut self, t: f64, fact: Fact) {
        // Close the samples now, or the last attempt's peak would look like a spike in the new attempt.
        if fact == Fact::Rescue(Rescue::Restarted) {
            self.scan(t);
            self.close_samples(t);
            self.agents.publish_progress(t, &mut self.state);
            self.agents.restart();
        }
        self.state.ledger.publish(t, fact);
    }

    /// Records all that has been read of each pool, and any peak that only the kernel saw.
    fn close_samples(&mut self, t: f64) {
        self.attempt(t, Part::Pools, |it| it.state.read_pools(t, Urgency::Closing));
    }

    /// Returns the seconds until the next tick.
    fn tick(&mut self, t: f64) -> f64 {
        let calm = self.state.pools.is_calm(t) && !self.state.ledger.judge.wants_detail();
        let is_declared = self.state.pools.host().is_some_and(|host| host.others_bytes.is_some());
        if self.scans.is_due(t, calm, is_declared) {
            self.scan(t);
        }
        let read_host = self.attempt(t, Part::Pools, |it| {
            let State { devices, pools, ledger, .. } = &mut it.state;
            devices.discover(t, Duration::ZERO, pools, ledger);
            it.state.read_pools(t, Urgency::Tick)
        });
        if let Some(host) = self.state.pools.host().filter(|_| read_host).cloned() {
            self.attempt(t, Part::Decisions, |it| it.follow_a_jump(t, &host));
            if self.scans.was_at(t) && self.snapshots.is_due(t, host.used(), host.reading.limit_bytes, calm) {
                self.attempt(t, Part::Processes, |it| it.state.publish_snapshot(t));
                // Messages describe a rise in steps, so record the step now. An old job's steps are seldom recorded.
                self.agents.publish_progress(t, &mut self.state);
            }
        }
        self.attempt(t, Part::Decisions, |it| it.decide(t));
        let wanted_s = self.state.ledger.judge.wanted_interval_s(t).unwrap_or(f64::INFINITY);
        self.state.pools.interval_s(t).min(wanted_s).max(MIN_READING_INTERVAL_S)
    }

    /// Says whether the judge had anything to be done.
    fn decide(&mut self, t: f64) -> bool {
        self.executor.collect_survey(t, Duration::ZERO, &mut self.state);
        let actions = self.state.ledger.judge.decide(t);
        let any = !actions.is_empty();
        // With a new reading and an old scan, the job's latest growth would look like another program's.
        if !self.scans.was_at(t) && actions.iter().any(|action| matches!(action, Action::Snapshot)) {
            self.scan(t);
        }
        actions.into_iter().for_each(|action| self.executor.execute(t, action, &mut self.state));
        any
    }

    fn follow_a_jump(&mut self, t: f64, host: &Observation) {
        let (limit, headroom) = (host.reading.limit_bytes, host.reading.headroom());
        let Some(action) = self.state.ledger.judge.observe_reading(t, host.used(), limit, headroom) else { return };
        if !self.scans.was_at(t) && self.scans.allows_one_for_a_jump(t) {
            self.scan(t);
        }
        if self.scans.was_at(t) {
            self.executor.execute(t, action, &mut self.state);
        }
    }

    fn scan(&mut self, t: f64) {
        let cpu_before = thread_cpu_s();
        let ended = self.scan_processes(t);
        self.scans.record(t, thread_cpu_s() - cpu_before);
        self.check_kills(t, &ended, None);
    }

    /// Gives the processes that have ended.
    fn scan_processes(&mut self, t: f64) -> Vec<u32> {
        let ended = self.attempt(t, Part::Processes, |it| it.state.processes.scan());
        self.state.link.iter_mut().for_each(|link| link.requests.forget(&ended));
        self.state.devices.forget(&ended);
        ended
    }

    fn check_kills(&mut self, t: f64, ended: &[u32], end: Option<End>) {
        let kills = self.attempt(t, Part::Kills, |it| it.kills.check(t, &it.state.processes, ended, end));
        if !kills.is_empty() {
            self.close_samples(t);
        }
        self.state.ledger.publish_all(t, kills.into_iter().map(Fact::OomKill));
    }

    fn finish(mut self, t: f64, end: End, inbox: &Inbox) -> Summary {
        self.attempt(t, Part::Agents, |it| it.agents.finish(t, &mut it.state));
        self.state.ledger.judge.close();
        let ended = self.scan_processes(t);
        self.close_samples(t);
        self.check_kills(t, &ended, Some(end));
        let expected_agent = self.state.link.is_some() && self.state.processes.ever_had_python;
        if expected_agent && t > AGENT_CONNECTS_WITHIN_S && !self.agents.ever_heard {
            self.state.ledger.note(t, NO_AGENT.to_owned());
        }
        self.executor.stop_tracing();
        for command in inbox.take() {
            if let Command::Publish(fact) = command {
                self.state.ledger.publish(t, *fact);
            }
        }
        self.state.ledger.publish(t, Fact::End(end));
        while self.attempt(t, Part::Decisions, |it| it.decide(t)) {}
        self.state.ledger.summary().clone()
    }
}

fn thread_cpu_s() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    Duration::try_from(time).unwrap_or_default().as_secs_f64()
}
