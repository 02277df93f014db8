//! `gangway top`: a live table of rates.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::style::Stylize;
use ratatui::text::{Line, Text};
use ratatui::widgets::Paragraph;
use serde_json::Value;

use super::stats::count;
use super::table::{join, table};
use super::{Daemon, items, print, text};
use crate::control::Request;

const DISK_HEADER: [&str; 9] =
    ["disk", "state", "iops", "read", "write", "lat", "kicks", "irqs", "errors"];
const PORT_HEADER: [&str; 10] =
    ["port", "state", "tx pps", "tx", "rx pps", "rx", "seg/f", "kicks", "irqs", "drops"];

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

struct Sample {
    time: Instant,
    report: Value,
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
        Ok(Sample { report: self.daemon.ask(&Request::Stats)?, time: Instant::now() })
    }

    fn watch(&self, terminal: &mut DefaultTerminal, mut last: Sample) -> anyhow::Result<()> {
        let (mut screen, mut next_look, mut scroll) =
            (render(&last, &last), last.time + self.interval, 0u16);
        loop {
            scroll = scroll.min(screen.lines().count() as u16);
            terminal.draw(|frame| {
                let is_header = |line: &str| line.contains("  STATE  ");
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

/// How one device's or poller's counters have grown.
struct Growth<'a> {
    before: &'a Value,
    now: &'a Value,
    seconds: f64,
}

impl Growth<'_> {
    fn of(&self, fields: &[&str]) -> f64 {
        let growth =
            |field: &&str| count(self.now, field).saturating_sub(count(self.before, field));
        fields.iter().map(growth).sum::<u64>() as f64
    }

    fn rate(&self, fields: &[&str], unit: &str) -> String {
        let scale = if unit == "b" { 8.0 } else { 1.0 };
        scaled(scale * self.of(fields) / self.seconds, &["", "k", "M", "G"]) + unit
    }

    fn row(&self, own: impl IntoIterator<Item = String>, faults: &str) -> Vec<String> {
        let name = ["name", "state"].map(|field| text(&self.now[field]).to_owned());
        name.into_iter()
            .chain(own)
            .chain(["kicks", "interrupts", faults].map(|field| self.rate(&[field], "")))
            .collect()
    }

    fn disk(&self) -> Vec<String> {
        let requests = ["reads", "writes", "flushes", "discards", "write_zeroes"];
        let latency = match self.of(&requests) {
            0.0 => "-".into(),
            count => scaled(self.of(&["request_nanos"]) / count, &["ns", "us", "ms", "s"]),
        };
        self.row(
            [
                self.rate(&requests, ""),
                self.rate(&["read_bytes"], "B"),
                self.rate(&["written_bytes"], "B"),
                latency,
            ],
            "errors",
        )
    }

    fn port(&self) -> Vec<String> {
        let segments = match self.of(&["rx_frames"]) {
            0.0 => "-".into(),
            frames => format!(
                "{:.1}",
                1.0 + (self.of(&["merged_segments"]) - self.of(&["merged_frames"])) / frames
            ),
        };
        let rates = [("tx_frames", ""), ("tx_bytes", "b"), ("rx_frames", ""), ("rx_bytes", "b")];
        self.row(
            rates.map(|(field, unit)| self.rate(&[field], unit)).into_iter().chain([segments]),
            "dropped",
        )
    }
}

fn render(earlier: &Sample, later: &Sample) -> String {
    let seconds = (later.time - earlier.time).as_secs_f64().max(1e-9);
    let growths = |list: &'static str, key: &'static str| {
        items(&later.report, list).map(move |now| {
            let before = items(&earlier.report, list).find(|before| before[key] == now[key]);
            Growth { before: before.unwrap_or(now), now, seconds }
        })
    };
    let load = |poller: Growth<'_>| {
        format!(
            "  CPU {}: {:.0}%",
            poller.now["cpu"],
            (poller.of(&["busy_nanos"]) / 1e7 / seconds).min(100.0)
        )
    };
    let (disks, ports): (Vec<_>, Vec<_>) =
        growths("devices", "name").partition(|it| it.now["kind"] == "blk");
    join([
        format!("Poller load{}\n", growths("pollers", "cpu").map(load).collect::<String>()),
        table(&DISK_HEADER, 2, disks.iter().map(Growth::disk)),
        table(&PORT_HEADER, 2, ports.iter().map(Growth::port)),
    ])
}

/// Each unit is a thousand of the one before.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut step = 0;
    while value >= 999.5 && step + 1 < units.len() {
        (value, step) = (value / 1000.0, step + 1);
    }
    let decimals = usize::from(step > 0 && value < 9.95);
    format!("{value:.decimals$}{}", units[step])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn rows_show_what_has_happened_between_two_samples() {
        let sample = |time, n: u64| Sample {
            time,
            report: json!({
                "pollers": [{ "cpu": 3, "busy_nanos": 500_000_000 * n }],
                "devices": [
                    { "name": "db", "kind": "blk", "state": "connected", "reads": 3000 * n, "writes": 1000 * n,
                      "read_bytes": 24_000_000 * n, "request_nanos": 340_000_000 * n, "kicks": 2 * n },
                    { "name": "web", "kind": "net", "state": "waiting", "rx_frames": 100 * n, "rx_bytes": 250_000 * n,
                      "merged_frames": 50 * n, "merged_segments": 500 * n, "rx_dropped_full": 4 * n, "tx_dropped_vlan": 2 * n },
                ],
            }),
        };
        let start = Instant::now();
        let screen = render(&sample(start, 5), &sample(start + Duration::from_secs(2), 6));
        let lines: Vec<String> = screen
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect();
        assert_eq!(lines[0], "Poller load CPU 3: 25%");
        assert_eq!(lines[3], "db connected 2.0k 12MB 0B 85us 1 0 0");
        assert_eq!(lines[6], "web waiting 0 0b 50 1.0Mb 5.5 0 0 3");
    }
}
