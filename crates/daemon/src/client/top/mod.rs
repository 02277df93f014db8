//! `gangway top`: a live table of rates.

mod rates;

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::style::Stylize;
use ratatui::text::{Line, Text};
use ratatui::widgets::Paragraph;
use rates::{Sample, render};

use super::{Daemon, print};
use crate::control::Request;

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    daemon: Daemon,
    /// The time between two looks
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
    interval: Duration,
    /// Print one table and stop, as when the output is no terminal
    #[arg(long)]
    once: bool,
}

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let first = flags.sample()?;
    if flags.once || !std::io::stdout().is_terminal() {
        std::thread::sleep(flags.interval);
        return print(&render(&first, &flags.sample()?));
    }
    let outcome = flags.watch(&mut ratatui::try_init()?, first);
    ratatui::restore();
    outcome
}

impl Flags {
    fn sample(&self) -> anyhow::Result<Sample> {
        Ok(Sample {
            report: self.daemon.ask(&Request::Stats { name: None })?,
            time: Instant::now(),
        })
    }

    fn watch(&self, terminal: &mut DefaultTerminal, mut last: Sample) -> anyhow::Result<()> {
        let (mut screen, mut next_look, mut scroll) =
            (render(&last, &last), last.time + self.interval, 0u16);
        loop {
            scroll = scroll.min(screen.lines().count() as u16);
            terminal.draw(|frame| {
                let is_header = |line: &str| {
                    ["  STATE  ", "  WEIGHT  ", "  CAUSE  "].iter().any(|it| line.contains(it))
                };
                let lines = screen.lines().map(|line| {
                    if is_header(line) { Line::raw(line).reversed() } else { Line::raw(line) }
                });
                let text = Text::from_iter(lines.chain(
                    ["", "Rates are per second. q quits, and the arrows scroll."].map(Line::raw),
                ));
                frame.render_widget(Paragraph::new(text).scroll((scroll, 0)), frame.area());
            })?;
            if !event::poll(next_look.saturating_duration_since(Instant::now()))? {
                // A daemon that restarts is worth waiting for.
                screen = match self.sample() {
                    Ok(sample) => render(&std::mem::replace(&mut last, sample), &last),
                    Err(error) => format!("{error:#}"),
                };
                next_look = Instant::now() + self.interval;
            } else if let Event::Key(key) = event::read()? {
                match key.code {
                    KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                    KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                        return Ok(());
                    }
                    KeyCode::Down => scroll += 1,
                    KeyCode::Up => scroll = scroll.saturating_sub(1),
                    _ => {}
                }
            }
        }
    }
}
