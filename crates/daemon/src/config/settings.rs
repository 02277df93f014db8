//! What holds for the daemon as a whole.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use gangway_blk_backend::OnFull;
use gangway_poll::Spin;

use super::blk::on_full;
use super::fields::Fields;
use super::values::{CpuList, duration_in, group, on_off, socket_path};

#[derive(Clone, Default, PartialEq, clap::Args)]
pub struct Settings {
    /// The CPUs to poll on, one thread each, like 2,4-7 [default: the last one]
    #[arg(long, value_name = "LIST")]
    poll_cpus: Option<CpuList>,
    /// Poll a queue for at least this long after its last work [default: 200us]
    #[arg(long, value_name = "TIME", value_parser = spin_time)]
    spin: Option<Duration>,
    /// And for up to this long, if its work comes with such pauses [default: 2ms]
    #[arg(long, value_name = "TIME", value_parser = spin_time)]
    max_spin: Option<Duration>,
    /// Listen here for the commands that talk to a running daemon
    #[arg(long, value_name = "SOCKET", value_parser = socket_path)]
    pub control: Option<PathBuf>,
    /// Let this group use the control socket too
    #[arg(long, value_name = "GROUP", value_parser = |name: &str| group(name).map(|_| name.to_owned()))]
    control_group: Option<String>,
    /// Keep live changes here [default: the control socket's path and .state]
    #[arg(long, value_name = "FILE")]
    pub state: Option<PathBuf>,
    /// Serve Prometheus metrics on a port of 127.0.0.1, or on ADDRESS:PORT
    #[arg(long, value_name = "PORT", value_parser = metrics_address)]
    pub metrics: Option<SocketAddr>,
    /// Let the TAPs that the daemon makes outlast it
    #[arg(long)]
    pub keep_taps: bool,
    /// What becomes of a write to a full store, unless its disk says otherwise [default: fail]
    #[arg(long, value_name = "wait|fail", value_parser = on_full)]
    pub on_full: Option<OnFull>,
}

impl Settings {
    pub(super) fn take(fields: &mut Fields) -> Result<Self, String> {
        Ok(Self {
            poll_cpus: fields
                .take_with("poll-cpus", |text| text.parse::<CpuList>()?.if_online())?,
            spin: fields.take_with("spin", spin_time)?,
            max_spin: fields.take_with("max-spin", spin_time)?,
            control: fields.take_with("control", socket_path)?,
            control_group: fields.take("control-group")?,
            state: fields.take("state")?,
            metrics: fields.take_with("metrics", metrics_address)?,
            keep_taps: fields.take_with("keep-taps", on_off)?.unwrap_or(false),
            on_full: fields.take_with("on-full", on_full)?,
        })
    }

    pub(super) fn or(self, other: Self) -> Self {
        Self {
            poll_cpus: self.poll_cpus.or(other.poll_cpus),
            spin: self.spin.or(other.spin),
            max_spin: self.max_spin.or(other.max_spin),
            control: self.control.or(other.control),
            control_group: self.control_group.or(other.control_group),
            state: self.state.or(other.state),
            metrics: self.metrics.or(other.metrics),
            keep_taps: self.keep_taps || other.keep_taps,
            on_full: self.on_full.or(other.on_full),
        }
    }

    /// It looks a name up, which may block.
    pub fn control_group(&self) -> anyhow::Result<Option<u32>> {
        let look_up = |name| group(name).map_err(|cause| anyhow!("control-group={name}: {cause}"));
        self.control_group.as_deref().map(look_up).transpose()
    }

    /// Empty for the default.
    pub fn poll_cpus(&self) -> anyhow::Result<Vec<usize>> {
        let list = self.poll_cpus.clone().map(CpuList::if_online).transpose();
        Ok(list.map_err(anyhow::Error::msg)?.map(|list| list.0).unwrap_or_default())
    }

    /// The default of either key gives way to the other's value.
    pub fn spin(&self) -> Spin {
        let default = Spin::default();
        let most = self.max_spin.unwrap_or(default.most.max(self.spin.unwrap_or_default()));
        Spin { least: self.spin.unwrap_or(default.least).min(most), most }
    }

    pub fn state_file(&self) -> Option<PathBuf> {
        let beside = |control: &PathBuf| {
            let mut path = control.clone();
            path.as_mut_os_string().push(".state");
            path
        };
        self.state.clone().or(self.control.as_ref().map(beside))
    }
}

fn spin_time(text: &str) -> Result<Duration, String> {
    duration_in(Duration::ZERO..=Duration::from_secs(3600))(text)
}

fn metrics_address(text: &str) -> Result<SocketAddr, &'static str> {
    let port = text.strip_prefix("localhost:").unwrap_or(text);
    let on_loopback = port.parse().ok().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback
        .or(text.parse().ok())
        .ok_or("expected a port like 9477, or an address like 192.0.2.1:9477")
}
