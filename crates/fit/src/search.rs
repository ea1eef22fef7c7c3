//! Finds the largest number that fits, in few rehearsals. Memory is nearly linear in a batch size or a length.

/// After this many guesses in a row with the same verdict, the linear estimate is a poor guide, so the search bisects.
const MAX_RUN: usize = 3;

pub struct Search {
    /// The numbers that have not been ruled out.
    open: std::ops::RangeInclusive<u64>,
    /// Each number tried, whether it fitted, and its need as a share of the limit.
    tried: Vec<(u64, bool, f64)>,
}

impl Search {
    pub fn new(range: std::ops::RangeInclusive<u64>) -> Self {
        Self { open: range, tried: Vec::new() }
    }

    pub fn observe(&mut self, number: u64, fits: bool, load: f64) {
        self.tried.push((number, fits, load));
        let (low, high) = (*self.open.start(), *self.open.end());
        self.open = match (fits, number.checked_sub(1)) {
            (true, _) => number + 1..=high,
            (false, Some(below)) => low..=below,
            (false, None) => std::ops::RangeInclusive::new(1, 0),
        };
    }

    /// `None` once the answer is known.
    pub fn next(&self) -> Option<u64> {
        let (low, high) = Some((*self.open.start(), *self.open.end())).filter(|_| !self.open.is_empty())?;
        let halfway = low + (high - low) / 2;
        let guess = match self.tried[..] {
            [] => low,
            // The second guess is far enough from the first to show the slope beside the job's fixed memory.
            [(first, _, load)] => (first.max(1) as f64 * (1.0 / load).clamp(2.0, 16.0)) as u64,
            [.., (a, _, load_a), (b, fits, load_b)] => {
                let run = self.tried.iter().rev().take_while(|it| it.1 == fits).count();
                let crossing = b as f64 + (1.0 - load_b) * (b as f64 - a as f64) / (load_b - load_a);
                let is_rising = (load_b - load_a) * (b as f64 - a as f64) > 0.0;
                if is_rising && (run % (MAX_RUN + 1) != 0) && self.tried.len() < 4 * MAX_RUN {
                    crossing as u64
                } else {
                    halfway
                }
            }
        };
        Some(guess.clamp(low, high))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn search(range: std::ops::RangeInclusive<u64>, load: impl Fn(u64) -> f64) -> (Option<u64>, usize) {
        let mut search = Search::new(range);
        while let Some(number) = search.next() {
            search.observe(number, load(number) <= 1.0, load(number));
        }
        (search.tried.iter().filter(|it| it.1).map(|it| it.0).max(), search.tried.len())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_line_takes_four_rehearsals(base in 0.0..1.2, slope in 1e-4..0.3, high in 1..4096u64) {
            let load = |number: u64| base + slope * number as f64;
            let (largest, count) = search(1..=high, load);
            prop_assert_eq!(largest, (1..=high).rfind(|it| load(*it) <= 1.0));
            prop_assert!(count <= 4, "{count}");
        }

        #[test]
        fn any_rising_need_is_searched_exactly(floor in 0.0..1.0f64, power in 0.3..3.0, edge in 1.0..5000.0f64, low in 0..9u64) {
            let load = |number: u64| (number as f64 / edge).powf(power).max(floor);
            let (largest, count) = search(low..=4096, load);
            prop_assert_eq!(largest, (low..=4096).rfind(|it| load(*it) <= 1.0));
            prop_assert!(count <= 4 * MAX_RUN + 13, "{count}");
        }
    }
}
