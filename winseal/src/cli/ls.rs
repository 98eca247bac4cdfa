//! `winseal ls`.

use anyhow::{Result, ensure};
use winseal_format::text::{human_size, matches_any};

use crate::cli::hold::holds_table;
use crate::cli::output::{print, print_json, table, to_the_second};
use crate::cli::places::{self, Folders};
use crate::investigate::inventory::{self, Inventory};

#[derive(clap::Args)]
#[command(after_help = "Nothing here is checked: that is what `verify` does.")]
pub struct Args {
    #[command(flatten)]
    places: places::Args,
    /// Only these hosts; * and ? match anything. Repeat it, or use commas
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', value_parser = super::units::host_pattern)]
    host: Vec<String>,
    /// A line for each segment
    #[arg(long, conflicts_with = "history")]
    segments: bool,
    /// A line for each connection, backlog, prune and hold in a server's manifests
    #[arg(long)]
    history: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<u8> {
    let opened = args.places.open(Folders::AsTheyChange)?;
    let mut inventory = inventory::take(&opened.places, &opened.paths, &args.host, args.history)?;
    inventory.hosts.retain(|host| args.host.is_empty() || matches_any(&args.host, &host.host));
    ensure!(args.host.is_empty() || !inventory.hosts.is_empty(), "no host matches --host");
    match args {
        Args { json: true, .. } => print_json(&inventory),
        Args { segments: true, .. } => print(&segments(&inventory)),
        Args { history: true, .. } => print(&history(&inventory)),
        _ => print(&hosts(&inventory)),
    }?;
    Ok(0)
}

fn hosts(inventory: &Inventory) -> String {
    let rows = inventory.hosts.iter().map(|host| {
        let [from, to] = [&host.from, &host.to].map(|time| to_the_second(time.as_deref()));
        let backlog = if host.backlog_bytes == 0 { String::new() } else { human_size(host.backlog_bytes) };
        let (runs, segments) = (host.runs.to_string(), host.segments.len().to_string());
        [host.host.clone(), from, to, runs, segments, human_size(host.bytes), backlog, host.folder.clone()]
    });
    let hosts = table(["HOST", "FROM", "TO", "RUNS", "SEGMENTS", "SIZE", "BACKLOG", "FOLDER"], rows);
    if inventory.holds.is_empty() { hosts } else { format!("{hosts}\n{}", holds_table(&inventory.holds)) }
}

fn segments(inventory: &Inventory) -> String {
    let rows = inventory.hosts.iter().flat_map(|host| {
        host.segments.iter().map(|segment| {
            let [from, to] = [&segment.from, &segment.to].map(|time| to_the_second(Some(time)));
            [host.host.clone(), from, to, human_size(segment.bytes), segment.name.clone()]
        })
    });
    table(["HOST", "FROM", "TO", "SIZE", "SEGMENT"], rows)
}

fn history(inventory: &Inventory) -> String {
    let mut rows: Vec<_> =
        inventory.hosts.iter().flat_map(|host| host.history.iter().map(move |event| (event, host))).collect();
    rows.sort_by_key(|(event, _)| &event.time);
    let rows =
        rows.iter().map(|(event, host)| [to_the_second(Some(&event.time)), host.host.clone(), event.what.clone()]);
    table(["TIME", "HOST", "WHAT"], rows)
}
