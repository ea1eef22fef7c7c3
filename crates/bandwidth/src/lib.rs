//! Which copies to time, and what their timings say about a link.

mod fit;
mod link;
mod route;

pub use fit::{Curve, Point};
pub use link::Link;
pub use route::{Direction, Route};

use memwarden_judge::common::size::format_size;
use serde::{Deserialize, Serialize};

/// One page: smaller copies take no less time.
pub const SMALLEST: u64 = 4 << 10;
/// Well past the size at which a link reaches its full rate.
pub const DEFAULT_LARGEST: u64 = 256 << 20;
/// Long enough for an idle link to leave its power-saving state.
const WARM_UP_S: f64 = 0.03;
/// Keeps a whole sweep to a few seconds.
const TIME_PER_POINT_S: f64 = 0.04;
/// Packet overhead leaves a healthy link about four fifths of its capacity.
const POOR_SHARE_OF_LINK: f64 = 0.5;
/// Copies that beat the link by more than this took another path, such as NVLink to the CPU.
const MAX_SHARE_OF_LINK: f64 = 1.1;
/// Smaller copies are bound by latency, and say nothing about the link.
const MIN_LINK_BOUND_BYTES: u64 = 4 << 20;
/// A fit needs two sizes, and they are a factor of four apart.
const MIN_LARGEST: u64 = 4 * SMALLEST;
/// A sweep holds up to three buffers on each side of the link, and must leave half of the free memory unused.
const FREE_BYTES_PER_SIZE: u64 = 6;
/// The runs are bounded, since each run of a tiny copy has far more overhead than copying.
const WARM_UP_RUNS: (usize, usize) = (1, 200);
/// The minimum is enough for quartiles, and more than the maximum would not improve a median.
const TIMED_RUNS: (usize, usize) = (7, 101);

/// Something that copies.
pub trait Copier {
    type Error;

    /// The seconds that each of `runs` copies took.
    fn time(&mut self, route: Route, bytes: u64, runs: usize) -> Result<Vec<f64>, Self::Error>;
}

/// The largest size that is wanted and safe. It is a power of two, which PyTorch rounds pinned memory up to.
pub fn largest_size(wanted: u64, free_bytes: u64) -> Result<u64, String> {
    match wanted.min(free_bytes / FREE_BYTES_PER_SIZE) {
        _ if wanted < MIN_LARGEST => Err(format!("the largest size must be at least 16 KiB, got {wanted} bytes")),
        size if size < MIN_LARGEST => {
            Err(format!("only {} is free, too little for the test buffers", format_size(free_bytes)))
        }
        size => Ok(1 << size.ilog2()),
    }
}

/// Times one size, after warming up with it. `None` if the timer gave nothing usable.
pub fn measure<C: Copier>(copier: &mut C, route: Route, bytes: u64, warm_s: f64) -> Result<Option<Point>, C::Error> {
    let Some(first) = Point::of(bytes, copier.time(route, bytes, 2)?) else { return Ok(None) };
    let runs = |seconds: f64, (min, max)| ((seconds / first.median_s) as usize).clamp(min, max);
    if warm_s > 0.0 {
        copier.time(route, bytes, runs(warm_s, WARM_UP_RUNS))?;
    }
    Ok(Point::of(bytes, copier.time(route, bytes, runs(TIME_PER_POINT_S, TIMED_RUNS))?))
}

/// Measures one size, starting with a warm-up. The result is in bytes a second.
pub fn rate<C: Copier>(copier: &mut C, route: Route, bytes: u64) -> Result<Option<f64>, C::Error> {
    Ok(measure(copier, route, bytes, WARM_UP_S)?.map(|point| point.bytes_per_s))
}

/// Times each route at sizes a factor of four apart, the largest first.
pub fn sweep<C: Copier>(copier: &mut C, routes: &[Route], largest: u64) -> Result<Vec<Curve>, C::Error> {
    let mut curves = Vec::new();
    for &route in routes {
        let mut points = Vec::new();
        for bytes in std::iter::successors(Some(largest), |size| Some(size / 4).filter(|&size| size >= SMALLEST)) {
            points.extend(measure(copier, route, bytes, if bytes == largest { WARM_UP_S } else { 0.0 })?);
        }
        points.reverse();
        curves.extend(Curve::fit(route, points));
    }
    Ok(curves)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub format: u32,
    /// Null with no accelerator.
    pub device: Option<String>,
    pub model: Option<String>,
    pub link: Option<Link>,
    pub degraded: bool,
    pub notes: Vec<String>,
    pub curves: Vec<Curve>,
}

impl Report {
    pub fn of_host(curves: Vec<Curve>) -> Self {
        let notes = vec!["no accelerator available; these are copies within host memory, on one thread".into()];
        Self { format: 1, device: None, model: None, link: None, degraded: false, notes, curves }
    }

    pub fn of_device(device: String, model: Option<String>, link: Option<Link>, curves: Vec<Curve>) -> Self {
        let one_way = curves.iter().filter(|curve| curve.route.pinned && curve.route.direction != Direction::Both);
        let large = one_way.flat_map(|curve| &curve.points).filter(|point| point.bytes >= MIN_LINK_BOUND_BYTES);
        let best = large.map(|point| point.bytes_per_s).reduce(f64::max);
        let link = link.filter(|link| best.is_none_or(|best| best <= MAX_SHARE_OF_LINK * link.bytes_per_s()));
        let notes: Vec<String> = link.iter().flat_map(|link| faults(link, best)).collect();
        Self { format: 1, device: Some(device), model, link, degraded: !notes.is_empty(), notes, curves }
    }

    /// Adds a note if the sizes were reduced to fit in memory.
    pub fn note_cut(&mut self, wanted: u64, largest: u64) {
        if largest <= wanted / 2 {
            self.notes.push(format!("sizes stop at {} to keep within free memory", format_size(largest)));
        }
    }
}

fn faults(link: &Link, best: Option<f64>) -> Vec<String> {
    let mut faults = Vec::new();
    if link.lanes < link.rated_lanes {
        let (lanes, rated) = (link.lanes, link.rated_lanes);
        faults.push(format!("degraded link: {lanes} of {rated} lanes are in use; check the slot and any riser"));
    }
    if link.generation < link.rated_generation {
        let (now, rated) = (link.generation, link.rated_generation);
        faults.push(format!(
            "degraded link: it runs at PCIe {now}.0 of a rated {rated}.0; check the slot and the firmware"
        ));
    }
    if let Some(share) = best.map(|best| best / link.bytes_per_s()).filter(|&share| share < POOR_SHARE_OF_LINK) {
        faults.push(format!(
            "degraded link: pinned copies reach {:.0}% of its capacity; it may be shared, or the memory on another \
             NUMA node",
            100.0 * share
        ));
    }
    faults
}
