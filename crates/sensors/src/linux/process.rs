//! One process, as `/proc` shows it. Files are parsed in place here: this is the sampler's main cost.

use super::kernel_file::{fields, number, page_bytes};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

/// The kernel's flag for a process that has forked and not run another program.
const FORKED_WITHOUT_EXEC: u64 = 0x40;
/// A command line or an environment can be huge, and the supervisor shares the job's limit.
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    /// The kernel's short name for it, which `exec` changes.
    pub name: [u8; 15],
    pub parent: u32,
    /// Dead, or dying with its memory already gone.
    pub ended: bool,
    /// It may still share pages with its parent.
    pub forked: bool,
    pub threads: u64,
    pub minor_faults: u64,
    pub virtual_bytes: u64,
    pub resident_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    /// Anonymous memory, in RAM or in swap.
    pub anon: u64,
    pub shared: u64,
    pub file: u64,
    pub resident_high_water: u64,
    /// Private memory that it may write to, whether or not it has.
    pub writable: u64,
}

/// Every method gives `None` once the process has gone.
#[derive(Clone, Copy, Debug)]
pub struct Process(pub u32);

impl Process {
    pub fn open(self, name: &str) -> Option<File> {
        File::open(format!("/proc/{}/{name}", self.0)).ok()
    }

    fn read(self, name: &str) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity(4096);
        self.open(name)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }

    pub fn stat(self) -> Option<Stat> {
        Stat::read(&self.open("stat")?)
    }

    pub fn memory(self) -> Option<Memory> {
        let keys = ["RssAnon:", "VmSwap:", "RssShmem:", "RssFile:", "VmHWM:", "VmRSS:", "VmData:"];
        let [anon, swap, shared, file, high_water, resident, writable] = fields(&self.read("status")?, keys);
        let bytes = |kibibytes: Option<u64>| kibibytes.unwrap_or(0) << 10;
        Some(Memory {
            // Sandboxed kernels give only the total.
            anon: (anon.or(resident)? << 10) + bytes(swap),
            shared: bytes(shared),
            file: bytes(file),
            resident_high_water: bytes(high_water),
            writable: bytes(writable),
        })
    }

    /// Anonymous bytes that no other process shares. This stalls the process's `mmap` calls for about 20 ms a
    /// GiB, so it is never polled.
    pub fn private_bytes(self) -> Option<u64> {
        Some(fields(&self.read("smaps_rollup")?, ["Private_Dirty:"])[0]? << 10)
    }

    pub fn command(self) -> Option<Vec<String>> {
        let line = self.read("cmdline").filter(|line| !line.is_empty()).or_else(|| self.read("comm"))?;
        let words = line.trim_ascii_end().split(|&byte| byte == 0).filter(|word| !word.is_empty());
        Some(words.map(|word| String::from_utf8_lossy(word).into_owned()).collect())
    }

    /// The first of `names` that the process started with, for each list of names.
    pub fn variables<const N: usize>(self, names: [&[&str]; N]) -> [Option<String>; N] {
        let environment = self.read("environ").unwrap_or_default();
        let value = |name: &&str| {
            let mut entries = environment.split(|&byte| byte == 0);
            let found = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
            Some(String::from_utf8_lossy(found).into_owned())
        };
        names.map(|choices| choices.iter().find_map(value))
    }

    /// The soft limit on virtual memory (`ulimit -v`), if there is one.
    pub fn address_space_limit(self) -> Option<u64> {
        let limits = String::from_utf8(self.read("limits")?).ok()?;
        limits.split_once("Max address space")?.1.split_whitespace().next()?.parse().ok()
    }

    /// Whether it has a handler for `signal`. `None` also if the kernel does not say, as under gVisor.
    pub fn catches(self, signal: i32) -> Option<bool> {
        let mask = || u64::from_str_radix(&self.status_field("SigCgt")?, 16).ok();
        mask().map(|mask| mask >> (signal - 1) & 1 == 1)
    }

    /// The id by which it knows itself, in its own PID namespace.
    pub fn own_pid(self) -> Option<u32> {
        self.status_field("NSpid")?.split_whitespace().next_back()?.parse().ok()
    }

    fn status_field(self, name: &str) -> Option<String> {
        let status = String::from_utf8_lossy(&self.read("status")?).into_owned();
        status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
    }

    /// Reads anonymous bytes from `statm`: the resident size, less mapped files and shared memory.
    pub fn anon_bytes(statm: &File) -> Option<u64> {
        let mut buffer = [0; 128];
        let length = statm.read_at(&mut buffer, 0).ok()?;
        let mut pages = buffer[..length].split(|&byte| byte == b' ').skip(1).map(number);
        let resident = pages.next()?.filter(|&resident| resident > 0)?;
        Some(resident.saturating_sub(pages.next()??) * page_bytes())
    }
}

impl Stat {
    pub fn read(file: &File) -> Option<Self> {
        let mut buffer = [0; 1024];
        let length = file.read_at(&mut buffer, 0).ok()?;
        Self::parse(&buffer[..length])
    }

    fn parse(line: &[u8]) -> Option<Self> {
        // The name comes first, in brackets, and may hold any byte.
        let name_end = line.iter().rposition(|&byte| byte == b')')?;
        let (mut name, after_name) = ([0; 15], line.get(name_end + 2..)?);
        name.iter_mut()
            .zip(line[..name_end].iter().skip_while(|&&byte| byte != b'(').skip(1))
            .for_each(|(to, from)| *to = *from);
        let mut words = [&[][..]; 22];
        words.iter_mut().zip(after_name.split(|&byte| byte == b' ')).for_each(|(slot, word)| *slot = word);
        let (threads, virtual_bytes) = (number(words[17])?, number(words[20])?);
        Some(Self {
            name,
            parent: number(words[1])?.try_into().ok()?,
            // A process whose main thread has left shows as a zombie while other threads go on.
            ended: virtual_bytes == 0 && threads <= 1,
            forked: number(words[6])? & FORKED_WITHOUT_EXEC != 0,
            threads,
            minor_faults: number(words[7])?,
            virtual_bytes,
            resident_bytes: number(words[21])?.saturating_mul(page_bytes()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_name_cannot_forge_the_figures(name: Vec<u8>, cut in 0usize..200) {
            let line = [b"7 (", &name[..], b") S 3 7 7 0 -1 64 55 0 0 0 1 1 0 0 20 0 1 0 99 8192 2 0"].concat();
            let stat = Stat::parse(&line).unwrap();
            prop_assert_eq!((stat.parent, stat.forked, stat.minor_faults, stat.virtual_bytes), (3, true, 55, 8192));
            Stat::parse(&line[..cut.min(line.len())]);
        }
    }
}
