//! Handles a rise that will reach the limit too soon for a forecast. It takes two quick censuses, at most once in a
//! job.

use super::subject::{MIN_CENSUS_BYTES, host_census_bytes};
use crate::action::Action;
use crate::common::growth::{Levels, Window};
use crate::common::pool::PoolId;
use crate::diagnosis::situation::{Breakdown, Context};
use crate::record::evidence::Census;
use log::debug;

/// Use must have risen for this long, and in each of these parts of that time by this share of the whole rise.
const CLIMB_S: f64 = 1.0;
const PARTS: usize = 4;
const MIN_PART_SHARE: f64 = 0.1;
/// The first census is taken when the limit is this near, and the second when this share of that room is left.
const FIRST_ETA_S: f64 = 2.0;
const SECOND_ROOM_SHARE: f64 = 0.6;
/// Give up after this long without an answer, or without a further rise.
const PATIENCE_S: f64 = 3.0;

#[derive(Clone, Copy, Debug, Default)]
pub enum LastLook {
    #[default]
    Unused,
    /// The next census is due at `next_level`, if there is to be one.
    Waiting {
        pid: u32,
        asked_at: f64,
        next_level: Option<f64>,
    },
    Between {
        pid: u32,
        since: f64,
        level: f64,
    },
    Used,
}

impl LastLook {
    pub fn is_under_way(&self) -> bool {
        matches!(self, Self::Waiting { .. } | Self::Between { .. })
    }

    /// Stops, because an investigation has opened and will ask for its own censuses.
    pub fn give_way(&mut self) {
        if self.is_under_way() {
            *self = Self::Used;
        }
    }

    pub fn advance(&mut self, t: f64, context: Context, actions: &mut Vec<Action>) -> Option<()> {
        let (history, ceiling) = context.host()?;
        let used = history.last()?.peak.bytes;
        match *self {
            Self::Unused => {
                let pid = climber(t, context)?;
                self.ask(t, pid, Some(ceiling - SECOND_ROOM_SHARE * (ceiling - used)), context, actions);
            }
            Self::Waiting { pid, asked_at, next_level } => {
                if context.evidence.censuses(&PoolId::Host).any(|(at, it)| it.pid == pid && *at >= asked_at) {
                    *self = next_level.map_or(Self::Used, |level| Self::Between { pid, since: t, level });
                } else if t - asked_at > PATIENCE_S {
                    actions.push(Action::CancelCensus { pool: PoolId::Host });
                    *self = Self::Used;
                } else {
                    actions.push(Action::Wake { pid });
                }
            }
            Self::Between { pid, level, .. } if used >= level => self.ask(t, pid, None, context, actions),
            Self::Between { since, .. } if t - since > PATIENCE_S => *self = Self::Used,
            Self::Between { .. } | Self::Used => {}
        }
        Some(())
    }

    fn ask(&mut self, t: f64, pid: u32, next_level: Option<f64>, context: Context, actions: &mut Vec<Action>) {
        let max_bytes = host_census_bytes(context);
        if max_bytes < MIN_CENSUS_BYTES {
            *self = Self::Used;
            return;
        }
        debug!("host: the limit is moments away, with no forecast; asking {pid} for a census");
        let census = Action::Census { pool: PoolId::Host, pids: vec![pid], stages: Census::USER_STAGE, max_bytes };
        actions.extend([Action::Snapshot, census, Action::Wake { pid }]);
        *self = Self::Waiting { pid, asked_at: t, next_level };
    }
}

/// The process that does most of a steady climb to a new high, if that is about to meet the limit.
fn climber(t: f64, context: Context) -> Option<u32> {
    let ((history, ceiling), window) = (context.host()?, Window { since: t - CLIMB_S, until: t });
    if window.since < context.alerts.start_up_end() {
        return None;
    }
    let levels = Levels::over(window, PARTS, |part| history.highest(part.since, part.until))?;
    let is_steady = levels.all().windows(2).all(|pair| pair[1] - pair[0] > MIN_PART_SHARE * levels.gain());
    let is_near = ceiling - levels.last() < FIRST_ETA_S * levels.rate(window);
    if !is_steady || !is_near || history.highest(0.0, window.since).is_some_and(|high| high >= levels.last()) {
        return None;
    }
    let rates = Breakdown::of(context.over(window))?;
    rates.growers.first().filter(|it| 2.0 * it.rate > rates.total).map(|it| it.pid)
}
