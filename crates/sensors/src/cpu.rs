//! How busy the machine's processors are, without waiting to find out.

pub use system::CpuMeter;

#[cfg(target_os = "linux")]
mod system {
    use std::io::{BufRead, BufReader};

    /// Fewer clock ticks than this give no useful ratio.
    const MIN_TICKS: u64 = 10;

    #[derive(Clone, Copy, Default)]
    struct Ticks {
        busy: u64,
        all: u64,
    }

    /// The start of the span last reported, and its end.
    pub struct CpuMeter(Ticks, Ticks);

    impl CpuMeter {
        pub fn start() -> Self {
            Self(Ticks::default(), ticks().unwrap_or_default())
        }

        /// The percentage in use since the last call. If that was too recent, the span before it is included.
        pub fn percent(&mut self) -> Option<f64> {
            let now = ticks()?;
            if now.all >= self.1.all + MIN_TICKS {
                *self = Self(self.1, now);
            }
            let all = now.all.checked_sub(self.0.all).filter(|&all| all > 0)?;
            Some(100.0 * now.busy.saturating_sub(self.0.busy).min(all) as f64 / all as f64)
        }
    }

    fn ticks() -> Option<Ticks> {
        let line = BufReader::new(std::fs::File::open("/proc/stat").ok()?).lines().next()?.ok()?;
        // The columns after the eighth are guests' time, which the first two include.
        let columns: Vec<u64> = line.split_whitespace().skip(1).take(8).map_while(|word| word.parse().ok()).collect();
        let (all, idle): (u64, u64) = (columns.iter().sum(), columns.get(3..5)?.iter().sum());
        Some(Ticks { busy: all - idle, all })
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    pub struct CpuMeter(Option<sysinfo::System>);

    impl CpuMeter {
        pub fn start() -> Self {
            Self(sysinfo::System::new().ok())
        }

        /// The share in use since the last call.
        pub fn percent(&mut self) -> Option<f64> {
            let system = self.0.as_mut()?;
            system.refresh_cpu_usage();
            Some(f64::from(system.global_cpu_usage())).filter(|percent| percent.is_finite())
        }
    }
}
