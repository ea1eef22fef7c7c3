//! The GPU driver, asked from a thread of its own: it can take seconds to start, and hangs when a device is lost.

use memwarden_judge::devices::{Tenant, Whole};
use memwarden_sensors::{Device, Devices};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

#[derive(Clone)]
pub struct Look {
    pub whole: Whole,
    /// The part of `whole.used` that is the driver's own.
    pub own: u64,
    pub source: String,
    pub tenants: Vec<Tenant>,
}

type Answer = Result<Option<Look>, String>;

pub struct Driver {
    /// Empty until the driver has started, and where there is none.
    pub devices: Devices,
    opening: Option<Receiver<Devices>>,
    questions: Sender<(Device, bool)>,
    answers: Receiver<Answer>,
    /// An answer is overdue, and nothing is asked until it has come.
    stuck: bool,
}

impl Driver {
    pub fn start() -> Self {
        let ((opened, opening), (questions, asked), (reply, answers)) =
            (mpsc::channel(), mpsc::channel::<(Device, bool)>(), mpsc::channel());
        let serve = move || {
            let devices = Devices::open();
            let any = !devices.all.is_empty();
            if opened.send(devices).is_ok() && any {
                asked.iter().for_each(|(device, tenants)| _ = reply.send(look(&device, tenants)));
            }
        };
        let _ = std::thread::Builder::new().name("memwarden-gpu".into()).spawn(serve);
        Self { devices: Devices::default(), opening: Some(opening), questions, answers, stuck: false }
    }

    pub fn is_ready(&mut self, patience: Duration) -> bool {
        match self.opening.as_ref().map(|opening| opening.recv_timeout(patience)) {
            Some(Err(RecvTimeoutError::Timeout)) => return false,
            Some(Ok(devices)) => self.devices = devices,
            _ => {}
        }
        self.opening = None;
        true
    }

    /// `Ok(None)` when the answer is late, or the device has no memory of its own.
    pub fn look(&mut self, device: &Device, tenants: bool, patience: Duration) -> Answer {
        self.stuck = self.stuck && self.answers.try_recv().is_err();
        if self.stuck || self.questions.send((device.clone(), tenants)).is_err() {
            return Ok(None);
        }
        let answer = self.answers.recv_timeout(patience);
        self.stuck = answer.is_err();
        answer.unwrap_or(Ok(None))
    }
}

fn look(device: &Device, tenants: bool) -> Answer {
    let Some(reading) = device.read_own().map_err(|error| error.to_string())? else { return Ok(None) };
    Ok(Some(Look {
        whole: Whole { total: reading.limit_bytes, used: reading.used_bytes },
        own: reading.kernel_bytes,
        source: reading.limit_source.to_string(),
        tenants: tenants.then(|| device.tenants()).flatten().unwrap_or_default(),
    }))
}
