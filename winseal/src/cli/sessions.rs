//! `winseal sessions`.

use std::io::Write;

use anyhow::Result;
use tracing::warn;
use winseal_format::text::{short_time, to_safe_json};

use crate::cli::events::{EXIT_HELP, ViewArgs, print_and_conclude};
use crate::cli::output::table;
use crate::cli::{filters, progress, reading};
use crate::events::index::Query;
use crate::investigate::sessions::{CUT, Session, Sessions};

const TITLES: [&str; 11] =
    ["HOST", "SESSION", "USER", "ADDRESS", "TTY", "FROM", "TO", "COMMANDS", "ROOT", "PROGRAM", "SSH KEY"];

#[derive(clap::Args)]
#[command(after_help = format!("With filters, it lists the logins that have such an event. {EXIT_HELP}"))]
pub struct Args {
    #[command(flatten)]
    log: reading::Args,
    /// How to print the logins
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    #[command(flatten)]
    view: ViewArgs,
    #[command(flatten)]
    filters: filters::Args,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// As a table, for people
    Text,
    /// One object a line
    Json,
}

pub fn run(args: &Args) -> Result<u8> {
    let inquiry = args.log.inquiry(progress::bar())?;
    let filter = args.filters.filter(inquiry.request.period);
    let (query, mut sessions) = (Query::of_sessions(&filter), Sessions::new(filter));
    let report = args.view.read(inquiry, &query, &mut sessions)?;
    if sessions.is_cut {
        warn!("{CUT}");
    }
    print_and_conclude(&report, |output| match args.format {
        Format::Text => output.write_all(table(TITLES, sessions.matching().map(row)).as_bytes()),
        Format::Json => sessions.matching().try_for_each(|session| writeln!(output, "{}", to_safe_json(session))),
    })
}

fn row(session: &Session) -> [String; TITLES.len()] {
    let cells = [
        Some(session.host.to_string()),
        Some(session.session.to_string()),
        session.login_user.clone().or(session.auid.map(|auid| auid.to_string())),
        session.address.clone(),
        session.tty.clone(),
        session.from.map(short_time),
        session.to.map(short_time),
        Some(session.commands.to_string()),
        Some(if session.became_root { "yes" } else { "no" }.to_owned()),
        session.exe.clone(),
        session.ssh_key.clone(),
    ];
    cells.map(Option::unwrap_or_default)
}
