//! The man page and the shell completions, both made from the command line's definition.

use std::io::{self, Write};

use clap_complete::Shell;
use clap_mangen::Man;

use crate::cli;

const FILES: &str = "\
.SH FILES
.TP
/etc/gangway/gangway.toml
The configuration of gangway.service.
.TP
/usr/share/doc/gangway/docs
The manual.
";

/// One page, with a section for each command.
pub fn write_page(out: &mut dyn Write) -> io::Result<()> {
    let mut command = cli::definition().disable_help_subcommand(true);
    command.build();
    let page = Man::new(command.clone()).section("8");
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    for verb in command.get_subcommands().filter(|verb| !verb.is_hide_set()) {
        let help = verb.clone().term_width(76).render_long_help().to_string();
        let help = help.replace('\\', "\\e").replace('-', "\\-").replace('\n', "\n\\&");
        writeln!(out, ".SH \"gangway {}\"\n.nf\n{help}\n.fi", verb.get_name())?;
    }
    out.write_all(FILES.as_bytes())
}

pub fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut cli::definition(), "gangway", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}
