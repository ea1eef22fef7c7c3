//! This job's use against `--limit` or Slurm's polled limit, as one of its own processes can work it out.

use memwarden_judge::common::size::parse_size;
use memwarden_sensors::{DeclaredLimit, LIMIT_VARIABLE, Reading, Tree, TreeUsage, job_root};
use std::time::{Duration, Instant};

/// The job's processes are scanned again only after this many times what a scan took.
const REST: u32 = 10;

pub struct DeclaredPool {
    limit: DeclaredLimit,
    tree: Tree,
    usage: TreeUsage,
    scanned: Option<(Instant, Duration)>,
}

/// The limit that the environment declares now.
fn declared_limit() -> Option<DeclaredLimit> {
    let given = |name| parse_size(&std::env::var(name).ok()?).ok();
    DeclaredLimit::given_or_slurms(given(LIMIT_VARIABLE).or_else(|| given("MEMWARDEN_LIMIT")))
}

impl DeclaredPool {
    /// Keeps `known` unless the limit has changed, since it remembers the memory in use when the job began.
    pub fn refresh(known: Option<Self>) -> Option<Self> {
        let limit = declared_limit()?;
        known.filter(|known| known.limit.bytes() == limit.bytes()).or_else(|| {
            let tree = Tree::from_root(job_root(std::process::id())).without_open_files();
            Some(Self { limit, tree, usage: TreeUsage::default(), scanned: None })
        })
    }

    /// `None` where the kernel's limit leaves less room.
    pub fn reading(&mut self, kernels: &Reading) -> Option<Reading> {
        if self.limit.bytes() < kernels.limit_bytes && self.scanned.is_none_or(|(at, took)| at.elapsed() >= REST * took)
        {
            let began = Instant::now();
            self.tree.scan();
            // The first scan reads every process on the machine, so its time says nothing about later scans.
            let took = if self.scanned.is_some() { began.elapsed() } else { Duration::ZERO };
            (self.usage, self.scanned) = (self.tree.usage(), Some((Instant::now(), took)));
        }
        self.limit.reading(kernels, &self.usage)
    }
}
