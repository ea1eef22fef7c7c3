//! Work that may hang, on a thread of its own: a lost GPU's driver, or `/proc` of a process that is stuck in the kernel.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

pub enum Answer<A> {
    Ready(A),
    /// It is still at work, or was not asked.
    Pending,
    /// The work panicked, or its thread could not be started.
    Failed,
}

pub trait Work<Q, A>: Send + 'static {
    fn answer(&mut self, question: Q) -> A;

    /// How soon to call `poll` if no question comes.
    fn poll_interval(&self) -> Option<Duration> {
        None
    }

    fn poll(&mut self) {}
}

struct Function<F>(F);

impl<Q, A, F: FnMut(Q) -> A + Send + 'static> Work<Q, A> for Function<F> {
    fn answer(&mut self, question: Q) -> A {
        self.0(question)
    }
}

/// Takes one question at a time.
pub struct Background<Q, A> {
    questions: Sender<Q>,
    answers: Receiver<A>,
    asked_at: Option<Instant>,
}

impl<Q: Send + 'static, A: Send + 'static> Background<Q, A> {
    pub fn spawn(name: &str, work: impl FnMut(Q) -> A + Send + 'static) -> Self {
        Self::start(name, Function(work))
    }

    pub fn start(name: &str, mut work: impl Work<Q, A>) -> Self {
        let ((questions, asked), (reply, answers)) = (mpsc::channel(), mpsc::channel());
        let serve = move || loop {
            match asked.recv_timeout(work.poll_interval().unwrap_or(Duration::MAX)) {
                Ok(question) => _ = reply.send(work.answer(question)),
                Err(RecvTimeoutError::Timeout) => work.poll(),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        };
        let _ = std::thread::Builder::new().name(name.to_owned()).spawn(serve);
        Self { questions, answers, asked_at: None }
    }

    /// How long it has been working on the current question.
    pub fn busy_for(&self) -> Option<Duration> {
        self.asked_at.map(|at| at.elapsed())
    }

    /// Does nothing while it is busy.
    pub fn ask(&mut self, question: Q) {
        if self.asked_at.is_none() {
            self.asked_at = Some(Instant::now());
            let _ = self.questions.send(question);
        }
    }

    /// Waits until the question is `timeout` old. So work that hangs is waited for once, and never again.
    pub fn answer(&mut self, timeout: Duration) -> Answer<A> {
        let Some(busy_for) = self.busy_for() else { return Answer::Pending };
        let answer = match self.answers.recv_timeout(timeout.saturating_sub(busy_for)) {
            Ok(answer) => Answer::Ready(answer),
            Err(RecvTimeoutError::Timeout) => return Answer::Pending,
            Err(RecvTimeoutError::Disconnected) => Answer::Failed,
        };
        self.asked_at = None;
        answer
    }

    /// Asks and waits. An answer to an earlier question that came too late is dropped.
    pub fn call(&mut self, question: Q, timeout: Duration) -> Option<A> {
        self.answer(Duration::ZERO);
        if self.asked_at.is_some() {
            return None;
        }
        self.ask(question);
        match self.answer(timeout) {
            Answer::Ready(answer) => Some(answer),
            Answer::Pending | Answer::Failed => None,
        }
    }
}
