//! The kernel log's record of whom the OOM killer chose. Most containers may not read it.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

/// The log gives process ids as the first PID namespace sees them.
const FIRST_PID_NAMESPACE: &str = "pid:[4026531836]";

#[derive(Debug, PartialEq, Eq)]
pub struct Victim {
    pub pid: u32,
}

pub struct KernelLog(File);

impl KernelLog {
    /// Follows the log from now on, where it can be read and its ids are ours.
    pub fn open() -> Option<Self> {
        std::fs::read_link("/proc/self/ns/pid").ok().filter(|link| link.as_os_str() == FIRST_PID_NAMESPACE)?;
        let flags = rustix::fs::OFlags::NONBLOCK.bits() as i32;
        let mut file = File::options().read(true).custom_flags(flags).open("/dev/kmsg").ok()?;
        file.seek(SeekFrom::End(0)).ok()?;
        Some(Self(file))
    }

    /// Those killed since the last call.
    pub fn victims(&mut self) -> Vec<Victim> {
        let (mut victims, mut record) = (Vec::new(), [0; 8192]);
        loop {
            match self.0.read(&mut record) {
                Ok(length @ 1..) => victims.extend(victim(&String::from_utf8_lossy(&record[..length]))),
                // Records were overwritten before we read them.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => return victims,
            }
        }
    }
}

fn victim(record: &str) -> Option<Victim> {
    let (_, rest) = record.split_once("Killed process ")?;
    Some(Victim { pid: rest.split(' ').next()?.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kill_records_name_a_victim() {
        let record = "3,912,77,-;Memory cgroup out of memory: Killed process 4182 (python) total-vm:9kB";
        assert_eq!(victim(record), Some(Victim { pid: 4182 }));
        assert_eq!(victim("6,913,78,-;oom_reaper: reaped process 4182 (python)"), None);
    }
}
