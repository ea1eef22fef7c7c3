//! The current causes, for all pools.

use crate::action::Action;
use crate::common::pool::PoolId;
use crate::diagnosis::situation::{Context, Diagnosis};
use crate::record::finding::CauseKind;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Position {
    First,
    Last,
}

impl Position {
    /// The host's growth comes before a device's. Only an error that ended the job comes before both.
    pub fn usual(pool: &PoolId) -> Self {
        if *pool == PoolId::Host { Self::First } else { Self::Last }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Verdicts {
    standing: Vec<Diagnosis>,
    changed: bool,
}

impl Verdicts {
    /// Replaces one pool's causes, and leaves the others'.
    pub fn replace(&mut self, pool: &PoolId, diagnoses: Vec<Diagnosis>, position: Position) {
        let rest = self.standing.iter().filter(|it| it.cause.pool.explained_by() != *pool).cloned().collect();
        let all = if position == Position::First { [diagnoses, rest] } else { [rest, diagnoses] }.concat();
        self.changed |= all != self.standing;
        self.standing = all;
    }

    /// Replaces the host's causes, unless one is known and these explain less.
    pub fn replace_unless_worse(&mut self, diagnoses: Vec<Diagnosis>, context: Context) {
        let was_known = context.summary.causes.first().is_some_and(|cause| cause.kind.is_known());
        if diagnoses.first().is_some_and(|it| it.cause.kind.is_known()) || !was_known {
            self.replace(&PoolId::Host, diagnoses, Position::First);
        } else {
            log::debug!("host: the last word explains less than the causes already found, which stand");
        }
    }

    pub fn take_back(&mut self, pool: &PoolId, kind: &CauseKind) {
        self.changed |= self.standing.extract_if(.., |it| it.cause.pool == *pool && it.cause.kind == *kind).count() > 0;
    }

    pub fn knows(&self, pool: &PoolId) -> bool {
        self.standing.iter().any(|it| it.cause.pool == *pool && it.cause.kind.is_known())
    }

    pub fn take_change(&mut self) -> Option<Action> {
        std::mem::take(&mut self.changed).then(|| Action::Explain(self.standing.clone()))
    }
}
