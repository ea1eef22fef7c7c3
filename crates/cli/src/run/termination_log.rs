//! Kubernetes shows what a container leaves in its termination log. The kernel may kill the supervisor along
//! with the job, so the log is kept up to date all along.

use memwarden_judge::record::rescue::Rescue;
use memwarden_judge::{Event, Fact, Summary};
use memwarden_views::alert_printer::PREFIX;
use memwarden_views::{message, text};
use memwarden_watch::Observer;
use std::io::Write;
use std::path::{Path, PathBuf};

/// The kubelet keeps only this much of the log.
const MAX_BYTES: usize = 4096;

/// `None` outside a pod: the kubelet makes the file, and memwarden never does.
pub fn observer() -> Option<Observer> {
    let path = std::env::var_os("MEMWARDEN_TERMINATION_LOG").map_or("/dev/termination-log".into(), PathBuf::from);
    path.is_file().then(|| -> Observer {
        Box::new(move |event, summary| contents(event, summary).into_iter().for_each(|text| write(&path, &text)))
    })
}

fn contents(event: &Event, summary: &Summary) -> Option<String> {
    match event.fact {
        Fact::End(_) | Fact::Causes(_) if summary.end.is_some() => Some(text::verdict(summary, None)),
        Fact::Alert(_) | Fact::Withdrawal(_) | Fact::Causes(_) | Fact::Rescue(Rescue::Restarted) => {
            let standing = summary.alerts.iter().rfind(|alert| alert.withdrawn_at_s.is_none());
            let alerts = standing.map(|alert| message::alert(alert, summary)).into_iter();
            Some(alerts.chain(summary.causes.iter().map(message::cause)).map(|it| it.render(PREFIX)).collect())
        }
        _ => None,
    }
}

fn write(path: &Path, text: &str) {
    // A message of the job's own is left alone.
    if !std::fs::read(path).is_ok_and(|existing| existing.is_empty() || existing.starts_with(PREFIX.as_bytes())) {
        return;
    }
    let end = (0..=text.len().min(MAX_BYTES)).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    // The file is a mount, so it can't be replaced. Truncating it first would leave it empty if we were killed.
    if let Ok(mut file) = std::fs::File::options().write(true).open(path) {
        let _ = file.write_all(&text.as_bytes()[..end]).and_then(|()| file.set_len(end as u64));
    }
}
