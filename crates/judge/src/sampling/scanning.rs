//! How often the job's processes are scanned. Scans get a fixed share of the time, so larger jobs are scanned less
//! often.

/// The rest after a scan, as a multiple of what scans cost, and its bounds in seconds.
#[derive(Clone, Copy)]
struct Rest(f64, (f64, f64));

/// Under the kernel's limit, scans give only the evidence, so they can be rare.
const CALM: Rest = Rest(3000.0, (2.0, 60.0));
const MOVING: Rest = Rest(1000.0, (0.35, 30.0));
/// Under a declared limit they give the reading itself.
const CALM_DECLARED: Rest = Rest(1500.0, (0.0, 5.0));
const MOVING_DECLARED: Rest = Rest(200.0, (0.0, 5.0));
/// Extra scans may take 1% of a core when processes end, and 5% during a jump, which is brief.
const REST_FOR_AN_EXIT: f64 = 100.0;
const REST_FOR_A_JUMP: f64 = 20.0;
/// The weight of the latest scan in their cost.
const SMOOTHING: f64 = 0.3;

#[derive(Clone, Debug, Default)]
pub struct ScanSchedule {
    scanned_at: Option<f64>,
    cost_s: f64,
}

impl ScanSchedule {
    pub fn record(&mut self, t: f64, cpu_s: f64) {
        // The first scan reads every process on the machine, so its cost does not predict later ones.
        if self.scanned_at.replace(t).is_some() {
            self.cost_s += SMOOTHING * (cpu_s - self.cost_s);
        }
    }

    pub fn was_at(&self, t: f64) -> bool {
        self.scanned_at == Some(t)
    }

    pub fn is_due(&self, t: f64, calm: bool, is_declared: bool) -> bool {
        let Rest(factor, (min_s, max_s)) = match (is_declared, calm) {
            (true, true) => CALM_DECLARED,
            (true, false) => MOVING_DECLARED,
            (false, true) => CALM,
            (false, false) => MOVING,
        };
        self.has_rested(t, (factor * self.cost_s).clamp(min_s, max_s))
    }

    pub fn allows_one_for_an_exit(&self, t: f64) -> bool {
        self.has_rested(t, REST_FOR_AN_EXIT * self.cost_s)
    }

    pub fn allows_one_for_a_jump(&self, t: f64) -> bool {
        self.has_rested(t, REST_FOR_A_JUMP * self.cost_s)
    }

    fn has_rested(&self, t: f64, seconds: f64) -> bool {
        self.scanned_at.is_none_or(|at| t - at >= seconds)
    }
}
