//! The host pool under each runtime's cgroup layout, laid out in a temporary directory.
#![cfg(target_os = "linux")]

use memwarden_sensors::{Host, Reading};
use tempfile::TempDir;

const GIB: u64 = 1 << 30;
const V2_MOUNT: &str = "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n";
const V1_UNLIMITED: u64 = 9223372036854771712;

struct Layout(TempDir);

impl Layout {
    /// A 64 GiB machine with 60 GiB available.
    fn new(cgroup: &str, mountinfo: &str) -> Self {
        let layout = Self(TempDir::new().unwrap());
        layout.write("proc/self/cgroup", cgroup).write("proc/self/mountinfo", mountinfo).machine(60, 0);
        layout
    }

    fn write(&self, path: &str, text: impl ToString) -> &Self {
        let path = self.0.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text.to_string()).unwrap();
        self
    }

    fn machine(&self, available: u64, swap: u64) -> &Self {
        let [total, available, swap] = [64, available, swap].map(|gibibytes| gibibytes << 20);
        let memory = format!("MemTotal: {total} kB\nMemFree: 1 kB\nMemAvailable: {available} kB\n");
        self.write("proc/meminfo", format!("{memory}SwapTotal: {swap} kB\nSwapFree: {swap} kB\n"))
    }

    /// Each cgroup also holds 1 GiB of file cache.
    fn v2(&self, name: &str, max: impl ToString, anon: u64) -> &Self {
        let file = |file: &str| format!("sys/fs/cgroup/{name}/memory.{file}");
        self.write(&file("max"), max).write(&file("current"), anon + GIB);
        self.write(&file("stat"), format!("anon {anon}\nfile {GIB}\nshmem 0\ninactive_file 0\nactive_file {GIB}\n"))
    }

    fn v1(&self, name: &str, limit: u64, inherited: u64, rss: u64) -> &Self {
        let file = |file: &str| format!("sys/fs/cgroup/memory/{name}/memory.{file}");
        self.write(&file("limit_in_bytes"), limit).write(&file("usage_in_bytes"), rss + GIB);
        let stat = format!("rss 1\nhierarchical_memory_limit {inherited}\ntotal_rss {rss}\ntotal_active_file {GIB}\n");
        self.write(&file("stat"), stat)
    }

    fn read(&self) -> Reading {
        Host::open_under(self.0.path()).unwrap().read().unwrap()
    }

    #[track_caller]
    fn shows(&self, limit: u64, used: u64, source: &str) {
        let reading = self.read();
        assert_eq!((reading.limit_bytes, reading.used_bytes, &*reading.limit_source), (limit, used, source));
    }
}

fn v1_mount(top: &str) -> String {
    format!("31 1 0:27 {top} /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n")
}

#[test]
fn docker_v2_in_its_own_namespace() {
    Layout::new("0::/\n", V2_MOUNT).v2("", 8 * GIB, 2 * GIB).shows(8 * GIB, 2 * GIB, "cgroup v2 /");
}

#[test]
fn docker_v1_on_a_hybrid_host() {
    let layout = Layout::new("4:memory:/docker/ab\n0::/\n", &(v1_mount("/docker/ab") + V2_MOUNT));
    layout.v1("", 4 * GIB, 4 * GIB, GIB).shows(4 * GIB, GIB, "cgroup v1 /docker/ab");
}

#[test]
fn a_v1_parent_that_the_mount_hides() {
    let layout = Layout::new("4:memory:/pod/app\n", &v1_mount("/pod/app"));
    layout.v1("", V1_UNLIMITED, 3 * GIB, GIB).shows(3 * GIB, GIB, "cgroup v1, a hidden parent of /pod/app");
}

#[test]
fn a_pod_is_weighed_against_the_pods_use() {
    let layout = Layout::new("0::/kubepods/pod/app\n", V2_MOUNT);
    layout.v2("kubepods", "max", 20 * GIB).v2("kubepods/pod/app", 8 * GIB, 2 * GIB);
    layout.v2("kubepods/pod", 10 * GIB, 3 * GIB).shows(8 * GIB, 2 * GIB, "cgroup v2 /kubepods/pod/app");
    layout.v2("kubepods/pod", 10 * GIB, 9 * GIB).shows(10 * GIB, 9 * GIB, "cgroup v2 /kubepods/pod");
}

#[test]
fn slurm_limits_the_job_above_the_task() {
    let layout = Layout::new("5:cpu,memory:/slurm/uid_7/job_9/step_0\n", &v1_mount("/"));
    layout.v1("slurm/uid_7/job_9/step_0", V1_UNLIMITED, 6 * GIB, GIB).v1(
        "slurm/uid_7/job_9",
        6 * GIB,
        6 * GIB,
        2 * GIB,
    );
    layout.shows(6 * GIB, 2 * GIB, "cgroup v1 /slurm/uid_7/job_9");

    let layout = Layout::new("0::/slurmstepd.scope/s5K/step_0/user/task_0\n", V2_MOUNT);
    layout.v2("slurmstepd.scope/s5K/step_0/user/task_0", "max", GIB).v2("slurmstepd.scope/s5K", 6 * GIB, GIB);
    layout.shows(6 * GIB, GIB, "cgroup v2 /slurmstepd.scope/s5K");
}

#[test]
fn systemd_memory_high_comes_before_max() {
    let layout = Layout::new("0::/user.slice\n", V2_MOUNT);
    layout.v2("user.slice", 8 * GIB, GIB).write("sys/fs/cgroup/user.slice/memory.high", 6 * GIB);
    layout.shows(6 * GIB, GIB, "cgroup v2 /user.slice, memory.high, which throttles");
}

#[test]
fn a_crowded_machine_is_tighter_than_a_roomy_cgroup() {
    Layout::new("0::/\n", V2_MOUNT).v2("", 32 * GIB, GIB).machine(2, 0).shows(64 * GIB, 62 * GIB, "machine");
}

#[test]
fn swap_is_the_least_of_the_cgroups_and_the_machines() {
    let layout = Layout::new("0::/\n", V2_MOUNT);
    assert_eq!(layout.v2("", 8 * GIB, GIB).machine(60, 4).read().swap_limit_bytes, 4 * GIB);
    assert_eq!(layout.write("sys/fs/cgroup/memory.swap.max", GIB).read().headroom(), 8 * GIB);
}

#[test]
fn an_unreadable_cgroup_is_named_and_the_machine_stands_in() {
    let layout = Layout::new("0::/job\n", V2_MOUNT);
    layout.v2("job", "plenty", GIB).shows(64 * GIB, 4 * GIB, "machine");
    let host = Host::open_under(layout.0.path()).unwrap();
    assert!(host.problems()[0].ends_with("job/memory.max: expected a number"), "{:?}", host.problems());
}

#[test]
fn gvisor_has_no_stat_and_calls_its_cache_unavailable() {
    let layout = Layout::new("1:memory:/\n", &v1_mount("/"));
    let [total, free, half] = [64, 58, 2].map(|gibibytes: u64| gibibytes << 20);
    let lists = format!("Active(file): {half} kB\nInactive(file): {half} kB\n");
    layout.write("proc/meminfo", format!("MemTotal: {total} kB\nMemFree: {free} kB\nMemAvailable: {free} kB\n{lists}"));
    layout.shows(64 * GIB, 2 * GIB, "machine");
    layout.write("sys/fs/cgroup/memory/memory.usage_in_bytes", 6 * GIB);
    layout.write("sys/fs/cgroup/memory/memory.limit_in_bytes", 8 * GIB).shows(8 * GIB, 2 * GIB, "cgroup v1 /");
}
