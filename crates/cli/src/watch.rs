//! `memwarden watch`: the terminal's side of the live view.

use crate::output::print;
use crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};
use crossterm::style::{Attribute, Color, Print, SetAttribute, SetForegroundColor};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use memwarden_views::live::{self, Line, Tone};
use memwarden_watch::recording::Recordings;
use std::io::{IsTerminal, Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// This is often enough to look live, and costs little on a network file system.
const REFRESH: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(after_help = "\
It only reads the recording, so leaving it never touches the job. Without a terminal it prints one screen.

Examples:
  memwarden watch       the latest recording
  memwarden watch rec   the job that was given --out rec")]
pub struct Options {
    /// Recordings, merged as one job's nodes [default: the latest one made without --out]
    #[arg(value_name = "DIR", env = "MEMWARDEN_OUT")]
    directories: Vec<PathBuf>,
}

/// Gives the terminal back as it was, however the view ends.
struct Terminal;

impl Terminal {
    fn take() -> std::io::Result<Self> {
        terminal::enable_raw_mode()?;
        let taken = Self;
        execute!(stdout(), terminal::EnterAlternateScreen, terminal::DisableLineWrap, cursor::Hide).map(|()| taken)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = execute!(stdout(), cursor::Show, terminal::EnableLineWrap, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

pub fn show(options: &Options) -> anyhow::Result<ExitCode> {
    let mut recordings = Recordings::follow(&crate::report::or_latest(&options.directories)?)?;
    if !stdout().is_terminal() || std::env::var_os("TERM").is_some_and(|name| name == "dumb") {
        let lines = live::screen(&recordings.job()?, 100, 30);
        return print(&lines.iter().map(|line| format!("{}\n", line.1.trim_end())).collect::<String>());
    }
    let terminated = Arc::new(AtomicBool::new(false));
    #[cfg(unix)]
    for signal in [signal_hook::consts::SIGTERM, signal_hook::consts::SIGINT] {
        signal_hook::flag::register(signal, terminated.clone())?;
    }
    let coloured = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let _terminal = Terminal::take()?;
    let (mut scroll, mut refreshed, mut drawn) = (0usize, Instant::now(), Vec::new());
    while !terminated.load(Relaxed) {
        // A pseudo-terminal that nobody has sized reports zero.
        let (width, height) = terminal::size().ok().filter(|size| size.0 > 0 && size.1 > 0).unwrap_or((80, 24));
        let rows = usize::from(height).saturating_sub(1).max(1);
        let lines = live::screen(&recordings.job()?, width.into(), height.into());
        scroll = scroll.min(lines.len().saturating_sub(rows));
        let keys = if lines.len() > rows { "q quit  ↑↓ scroll" } else { "q quit" };
        let blank = std::iter::repeat((Tone::Plain, String::new()));
        let visible = lines.into_iter().skip(scroll).chain(blank).take(rows).chain([(Tone::Faint, keys.to_owned())]);
        draw(visible.take(height.into()).collect(), &mut drawn, coloured)?;

        match event::poll(REFRESH.saturating_sub(refreshed.elapsed()))?.then(event::read).transpose()? {
            Some(Event::Key(key)) if key.kind != KeyEventKind::Release => match key.code {
                KeyCode::Char('q') | KeyCode::Esc => break,
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => break,
                KeyCode::Down | KeyCode::Char('j') => scroll += 1,
                KeyCode::Up | KeyCode::Char('k') => scroll = scroll.saturating_sub(1),
                KeyCode::PageDown | KeyCode::Char(' ') => scroll += rows,
                KeyCode::PageUp => scroll = scroll.saturating_sub(rows),
                _ => {}
            },
            Some(Event::Resize(..)) => drawn.clear(),
            _ => {}
        }
        if refreshed.elapsed() >= REFRESH {
            recordings.refresh()?;
            refreshed = Instant::now();
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes only the lines that differ from those `drawn`, so that text can be selected and a slow link keeps up.
fn draw(lines: Vec<Line>, drawn: &mut Vec<Line>, coloured: bool) -> std::io::Result<()> {
    let mut out = Vec::new();
    for (row, (tone, text)) in lines.iter().enumerate().filter(|&(row, line)| drawn.get(row) != Some(line)) {
        queue!(out, cursor::MoveTo(0, row as u16), Clear(ClearType::CurrentLine))?;
        match tone {
            Tone::Strong => queue!(out, SetAttribute(Attribute::Bold))?,
            Tone::Faint if coloured => queue!(out, SetAttribute(Attribute::Dim))?,
            Tone::Chart if coloured => queue!(out, SetForegroundColor(Color::DarkCyan))?,
            Tone::Warning if coloured => queue!(out, SetForegroundColor(Color::DarkYellow))?,
            Tone::Danger if coloured => queue!(out, SetForegroundColor(Color::Red))?,
            _ => {}
        }
        queue!(out, Print(text), SetAttribute(Attribute::Reset))?;
    }
    *drawn = lines;
    stdout().write_all(&out).and_then(|()| stdout().flush())
}
