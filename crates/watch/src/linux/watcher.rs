//! The sampling loop, on a thread of its own.

use super::agents::Agents;
use super::devices::DevicePools;
use super::host::HostPool;
use super::investigation::{Investigation, Scene};
use super::job::Job;
use super::kills::Kills;
use super::link::Link;
use super::pools::Pools;
use super::rescuer::Rescuer;
use crate::Ledger;
use crate::recording::masked;
use memwarden_judge::event::{End, FORMAT, Start};
use memwarden_judge::{Fact, Summary};
use memwarden_sensors::{Host, Tree, slurm_limit};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

/// Readings come often enough to see the headroom go at this rate, twice what one thread fills with small pages.
const FILL_BYTES_PER_S: f64 = 4e9;
const SHORTEST_TICK_S: f64 = 0.02;
const LONGEST_TICK_S: f64 = 1.0;

/// Which processes are the job.
pub enum Root {
    /// Every descendant of this process, less these helpers and theirs.
    Children { excluded: Vec<u32> },
    /// A process and its descendants.
    Process(u32),
}

pub struct Options {
    pub root: Root,
    pub started: Instant,
    pub command: Vec<String>,
    /// A limit on the job that the kernel doesn't show.
    pub limit: Option<u64>,
    pub threshold: Option<f64>,
    /// Look for growth at once, without waiting for an alert.
    pub diagnose: bool,
    /// The watcher runs within one of the job's own processes, and so looks for no causes.
    pub inside: bool,
    pub link: Option<Link>,
    /// Opened before the job starts, so that even its quickest kill is counted.
    pub host: Host,
}

enum Command {
    Tell(Fact),
    Exclude(u32),
    Scan,
    Rescue(Box<Rescuer>),
    Finish(End),
}

/// Reaches the watcher from any thread, without blocking.
#[derive(Clone)]
pub struct Sender {
    commands: mpsc::Sender<Command>,
    bell: Arc<OwnedFd>,
}

impl Sender {
    fn send(&self, command: Command) {
        let _ = self.commands.send(command);
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Publishes a fact, dated when the watcher takes it.
    pub fn tell(&self, fact: Fact) {
        self.send(Command::Tell(fact));
    }

    /// Keeps a child of the supervisor out of the job.
    pub fn exclude(&self, pid: u32) {
        self.send(Command::Exclude(pid));
    }

    /// From now on, acts when a limit is near.
    pub fn rescue(&self, rescuer: Rescuer) {
        self.send(Command::Rescue(Box::new(rescuer)));
    }

    /// Asks for a look at the processes now, as when one has ended.
    pub fn scan(&self) {
        self.send(Command::Scan);
    }
}

pub struct Watcher {
    sender: Sender,
    summary: mpsc::Receiver<Summary>,
}

impl Watcher {
    /// Starts watching. `make_ledger` runs on the new thread, so that a slow disk delays nobody else.
    pub fn spawn(
        options: Options,
        make_ledger: impl FnOnce(&Sender) -> Ledger + Send + 'static,
    ) -> std::io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let sender = Sender { commands, bell: Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?) };
        let (done, summary) = mpsc::channel();
        let (own, kills) = (sender.clone(), Kills::new(&options.host));
        std::thread::Builder::new().name("memwarden".into()).spawn(move || {
            let summary = Watch::new(options, kills, make_ledger(&own), &own).run(&inbox, &own.bell);
            let _ = done.send(summary);
        })?;
        Ok(Self { sender, summary })
    }

    pub fn sender(&self) -> &Sender {
        &self.sender
    }

    /// Records the job's end. `None` if the watcher has failed, or does not answer in time.
    pub fn finish(self, end: End, patience: Duration) -> Option<Summary> {
        self.sender.send(Command::Finish(end));
        self.summary.recv_timeout(patience).ok()
    }
}

struct Watch {
    started: Instant,
    ledger: Ledger,
    job: Job,
    host: HostPool,
    pools: Pools,
    devices: DevicePools,
    inside: bool,
    kills: Kills,
    agents: Option<Agents>,
    investigation: Investigation,
    rescuer: Option<Box<Rescuer>>,
    others_moving: bool,
    /// When each periodic task last ran.
    pools_read: f64,
    scanned: f64,
    snapshot: (f64, u64),
    followed: f64,
    scan_cost_s: f64,
}

impl Watch {
    fn new(options: Options, kills: Kills, mut ledger: Ledger, sender: &Sender) -> Self {
        let start = Start {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: super::node_name(),
            unix_time: SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .saturating_sub(options.started.elapsed())
                .as_secs_f64(),
            command: masked(&options.command),
            threshold: options.threshold,
        };
        ledger.publish(0.0, Fact::Start(start));
        let tree = match options.root {
            Root::Children { excluded } => Tree::below(std::process::id(), &excluded),
            Root::Process(pid) => Tree::from_root(pid),
        };
        let declared =
            options.limit.map(|bytes| (bytes, "--limit")).or_else(|| slurm_limit(|name| std::env::var(name).ok()));
        let never = f64::NEG_INFINITY;
        Self {
            started: options.started,
            ledger,
            job: Job::new(tree),
            host: HostPool::new(options.host, declared.map(|(bytes, source)| (bytes, source.to_owned()))),
            pools: Pools::new(),
            devices: DevicePools::new(!options.inside),
            inside: options.inside,
            kills,
            agents: options.link.map(Agents::new),
            investigation: Investigation::new(options.diagnose, sender.clone()),
            rescuer: None,
            others_moving: false,
            pools_read: never,
            scanned: never,
            snapshot: (never, 0),
            followed: 0.0,
            scan_cost_s: 0.0,
        }
    }

    fn now(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    fn run(mut self, inbox: &mpsc::Receiver<Command>, bell: &OwnedFd) -> Summary {
        let mut next_tick = 0.0;
        loop {
            let [rung, heard] = self.wait(bell, next_tick);
            let t = self.now();
            if let Some(agents) = self.agents.as_mut().filter(|_| heard) {
                agents.listen(t, &mut self.ledger, &mut self.job);
                self.devices.listen(t, agents, &mut self.job, &mut self.ledger);
            }
            if rung {
                let _ = rustix::io::read(bell, &mut [0; 8]);
                for command in inbox.try_iter() {
                    match command {
                        Command::Tell(fact) => self.ledger.publish(t, fact),
                        Command::Exclude(pid) => self.job.tree.exclude(pid),
                        Command::Scan if t - self.scanned > 100.0 * self.scan_cost_s => self.scan(t),
                        Command::Scan => {}
                        Command::Rescue(rescuer) => self.rescuer = Some(rescuer),
                        Command::Finish(end) => return self.finish(t, end, inbox),
                    }
                }
            }
            if t >= next_tick {
                next_tick = t + self.tick(t);
            }
        }
    }

    /// Says whether the bell rang, and whether an agent spoke.
    fn wait(&self, bell: &OwnedFd, until: f64) -> [bool; 2] {
        let timeout = Timespec::try_from(Duration::from_secs_f64((until - self.now()).max(0.0))).ok();
        let socket = self.agents.as_ref().map(|agents| agents.link.socket());
        let mut sources = vec![PollFd::new(bell, PollFlags::IN)];
        sources.extend(socket.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)));
        let _ = poll(&mut sources, timeout.as_ref());
        [0, 1].map(|index| sources.get(index).is_some_and(|source| !source.revents().is_empty()))
    }

    fn is_calm(&self, t: f64) -> bool {
        self.host.gauge.is_calm(t) && !self.others_moving && !self.investigation.wants_detail()
    }

    /// Returns the seconds until the next tick.
    fn tick(&mut self, t: f64) -> f64 {
        // Scans keep to a share of the time, so that a job of many processes is scanned less often.
        let calm = self.is_calm(t);
        let scan_interval = match (self.host.is_declared(), calm) {
            (true, true) => (1500.0 * self.scan_cost_s).min(5.0),
            (true, false) => (200.0 * self.scan_cost_s).min(5.0),
            (false, true) => (3000.0 * self.scan_cost_s).clamp(2.0, 60.0),
            (false, false) => (1000.0 * self.scan_cost_s).clamp(0.35, 30.0),
        };
        let before = self.host.used();
        if t - self.scanned >= scan_interval {
            self.scan(t);
        }
        self.host.read(t, &self.job, &mut self.ledger);
        if !self.inside
            && self.investigation.is_alarming(t, before, &self.host)
            && (self.scanned == t || t - self.scanned >= 20.0 * self.scan_cost_s)
        {
            self.scan_for_riser(t);
        }
        if self.scanned == t {
            self.take_snapshot(t);
        }
        let interval = self.host.gauge.interval_s(t).min(LONGEST_TICK_S);
        if self.host.gauge.is_due(t) {
            self.host.flush(t, &mut self.ledger);
        }
        if t - self.pools_read >= 0.9 * if self.others_moving { interval.min(0.2) } else { LONGEST_TICK_S } {
            (self.pools_read, self.others_moving) = (t, self.pools.read(t, &self.job, &mut self.ledger));
            self.others_moving |= self.devices.read(t, self.agents.as_ref(), &self.job, &mut self.ledger);
        }
        let scene =
            Scene { t, ledger: &mut self.ledger, job: &mut self.job, host: &self.host, agents: self.agents.as_mut() };
        let busy = !self.inside && self.investigation.advance(scene);
        let scene =
            Scene { t, ledger: &mut self.ledger, job: &mut self.job, host: &self.host, agents: self.agents.as_mut() };
        let busy = self.rescuer.as_mut().is_some_and(|rescuer| rescuer.advance(scene)) || busy;

        let safe_s = self.host.reading.headroom() as f64 / FILL_BYTES_PER_S;
        let wanted_s = if busy {
            0.05
        } else if self.others_moving || self.investigation.wants_detail() {
            interval.min(0.2)
        } else {
            interval
        };
        safe_s.min(wanted_s).max(SHORTEST_TICK_S)
    }

    fn scan(&mut self, t: f64) {
        let cpu_before = thread_cpu_s();
        let ended = self.job.scan();
        self.check_kills(t, &ended);
        // The job may put itself in a cgroup of its own, as `systemd-run` does.
        if t >= 1.3 * self.followed {
            self.followed = t;
            if self.job.largest().is_some_and(|(pid, _)| self.host.sensor.follow(pid)) {
                self.kills.recount(&self.host.sensor);
            }
        }
        // The first scan meets every process on the machine, and says nothing of later ones.
        if self.scanned.is_finite() {
            self.scan_cost_s = 0.7 * self.scan_cost_s + 0.3 * (thread_cpu_s() - cpu_before);
        }
        self.scanned = t;
    }

    fn check_kills(&mut self, t: f64, ended: &[u32]) {
        for kill in self.kills.check(t, &self.host.sensor, &self.job.tree, ended) {
            self.host.flush(t, &mut self.ledger);
            self.ledger.publish(t, Fact::OomKill(kill));
        }
    }

    /// Has the process that just grew most traced while it goes on growing.
    fn scan_for_riser(&mut self, t: f64) {
        if self.scanned < t {
            self.scan(t);
        }
        let riser = self.job.tree.members().iter().max_by_key(|(_, member)| member.gained);
        if let Some((&pid, _)) = riser.filter(|(_, member)| member.gained > self.host.reading.limit_bytes / 500) {
            self.job.introduce(t, pid, &mut self.ledger);
            self.job.last_riser = Some(pid);
            self.investigation.follow(t, pid, &self.job, &self.host);
        }
    }

    fn take_snapshot(&mut self, t: f64) {
        let unseen = self.job.tree.members().values().map(|member| member.unseen_peak).max();
        self.host.add_unseen_peak(unseen.unwrap_or(0));
        let (taken, high) = self.snapshot;
        let interval = (t / 60.0).clamp(if self.is_calm(t) { 5.0 } else { 0.3 }, 900.0);
        let used = self.host.used();
        if t - taken >= interval || used > high + self.host.reading.limit_bytes / 50 {
            self.snapshot = (t, high.max(used));
            self.job.publish_snapshot(t, &self.host.reading, &mut self.ledger);
        }
    }

    fn finish(mut self, t: f64, end: End, inbox: &mpsc::Receiver<Command>) -> Summary {
        if let Some(agents) = &mut self.agents {
            agents.finish(t, &mut self.ledger, &mut self.job);
            self.devices.listen(t, agents, &mut self.job, &mut self.ledger);
        }
        let mut ended = self.job.scan();
        // The job itself has ended, even if it was too quick to be seen; having succeeded, it was no victim.
        if end.exit_code == Some(0) {
            ended.clear();
        } else if ended.is_empty() {
            ended.extend([0, 0]);
        }
        self.host.read(t, &self.job, &mut self.ledger);
        self.pools.read(t, &self.job, &mut self.ledger);
        self.host.flush(t, &mut self.ledger);
        self.pools.flush(t, &mut self.ledger);
        self.devices.flush(t, &mut self.ledger);
        self.check_kills(t, &ended);
        if self.job.ever_had_python && t > 2.0 && self.agents.as_ref().is_some_and(|agents| !agents.ever_heard) {
            let note = "the agent never connected (Python before 3.10, -I, -E, -S, or PYTHONPATH replaced), so there are no steps or variable names";
            self.ledger.note(t, note.to_owned());
        }
        self.investigation.stop_tracing();
        for command in inbox.try_iter() {
            if let Command::Tell(fact) = command {
                self.ledger.publish(t, fact);
            }
        }
        self.ledger.publish(t, Fact::End(end));
        let scene =
            Scene { t, ledger: &mut self.ledger, job: &mut self.job, host: &self.host, agents: self.agents.as_mut() };
        if !self.inside {
            self.investigation.conclude(scene);
        }
        self.devices.conclude(t, self.agents.as_ref(), &mut self.ledger);
        self.ledger.summary
    }
}

pub fn thread_cpu_s() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}
