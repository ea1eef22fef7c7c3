//! Which jumps in use are worth tracing. Each one that is traced adds to the recording.

pub struct Jumps {
    high: u64,
    pub followed_at: f64,
}

impl Jumps {
    pub fn new() -> Self {
        Self { high: 0, followed_at: f64::NEG_INFINITY }
    }

    /// Whether use has just jumped, to a new high or by much of the headroom. New highs are bounded in number. A
    /// jump that recurs at every step is not, so it is followed ever more rarely.
    pub fn is_alarming(&mut self, t: f64, before: u64, used: u64, limit: u64, headroom: u64) -> bool {
        let rise = used.saturating_sub(before);
        let new_high = used > self.high + limit / 200;
        if new_high {
            self.high = used;
        }
        let rested = t - self.followed_at > (t / 60.0).clamp(5.0, 900.0);
        before > 0 && (new_high && rise > headroom / 100 || rise > headroom / 2 && rested)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_at_every_step_is_followed_rarely_and_a_higher_one_at_once() {
        let (mut jumps, mut followed, month) = (Jumps::new(), 0, 30 * 86_400);
        for t in (0..month).map(f64::from) {
            if jumps.is_alarming(t, 400, 800, 1000, 200) {
                (jumps.followed_at, followed) = (t, followed + 1);
            }
        }
        assert!((2000..4000).contains(&followed), "{followed}");
        jumps.followed_at = month.into();
        assert!(jumps.is_alarming(month.into(), 400, 820, 1000, 180));
    }
}
