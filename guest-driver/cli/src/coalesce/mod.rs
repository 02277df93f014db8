//! `gangway-guest coalesce`

mod link;

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{Args, ValueEnum};
use gangway_reassembly::Rules;
use gangway_reassembly::rule_frame::{Answer, Change, Request, Status};
use link::Link;

/// A busy port may drop an answer, and asking twice does no harm.
const ATTEMPTS: usize = 4;
const PATIENCE: Duration = Duration::from_millis(750);

#[derive(Args)]
pub struct Coalesce {
    /// A virtio-net interface that gangway serves, like eth0
    interface: String,
    state: Option<State>,
    /// The most segments in a frame
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(i64::from(Rules::MIN_SEGMENTS)..))]
    segments: Option<u16>,
    /// The longest that any segment may wait for the next, like 20us
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    hold: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum State {
    On,
    Off,
}

pub fn run(arguments: &Coalesce) -> anyhow::Result<()> {
    coalesce(arguments).context(arguments.interface.clone())
}

fn coalesce(arguments: &Coalesce) -> anyhow::Result<()> {
    let change = Change {
        enabled: arguments.state.map(|state| state == State::On),
        max_segments: arguments.segments,
        hold: arguments.hold,
    };
    let Answer { status, rules, limits, .. } = ask(&Link::open(&arguments.interface)?, change)?;
    let streams = match rules.longest_hold > rules.hold {
        true => format!(
            "streams: held up to {}us, or {}us while this guest is behind\n",
            rules.longest_hold.min(Rules::STREAM_HOLD).as_micros(),
            rules.longest_hold.as_micros()
        ),
        false => String::new(),
    };
    let [rules, limits] = [rules, limits].map(describe);
    match status {
        Status::Done => {
            Ok(write!(std::io::stdout(), "rules:  {rules}\nlimits: {limits}\n{streams}")?)
        }
        Status::BeyondLimits => bail!("nothing changed, because the host's limits are: {limits}"),
        Status::NotUnderstood => bail!("the host's gangway does not know this request"),
    }
}

fn ask(link: &Link, change: Change) -> anyhow::Result<Answer> {
    let id = std::process::id();
    for _ in 0..ATTEMPTS {
        link.send(&Request::encode(link.address, id, change)).context("cannot send")?;
        let is_ours = |frame: &[u8]| Answer::parse(frame).filter(|answer| answer.id == id);
        if let Some(answer) = link.receive(PATIENCE, is_ours).context("cannot receive")? {
            return Ok(answer);
        }
    }
    bail!("no answer came: is this interface served by gangway?")
}

fn describe(rules: Rules) -> String {
    let state = if rules.enabled { "on" } else { "off" };
    format!("{state}, {} segments, hold {}us", rules.max_segments, rules.hold.as_micros())
}
