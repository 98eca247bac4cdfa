//! `winseal stats`.

use std::io::Write;

use anyhow::Result;
use tracing::warn;
use winseal_format::text::{counted, rfc3339, shell_word, short_time, to_safe_json};

use crate::cli::events::{EXIT_HELP, ViewArgs, print_and_conclude};
use crate::cli::output::table_of;
use crate::cli::{filters, progress, reading};
use crate::events::index::Query;
use crate::events::{Datum, Field};
use crate::investigate::stats::{Row, Stats};

#[derive(clap::Args)]
#[command(after_help = EXIT_HELP)]
pub struct Args {
    #[command(flatten)]
    log: reading::Args,
    /// The fields whose values to count, such as exe, user, event or path. Repeat it, or use commas
    #[arg(long, required = true, value_name = "FIELD", value_delimiter = ',', value_parser = field)]
    by: Vec<Field>,
    /// Print only so many of the most frequent
    #[arg(long, value_name = "COUNT")]
    top: Option<usize>,
    /// How to print the counts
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
    let distinct = args.by.iter().enumerate().filter(|(position, field)| !args.by[..*position].contains(field));
    let fields: Vec<Field> = distinct.map(|(_, field)| *field).collect();
    let (query, mut stats) = (Query::of(&filter), Stats::new(filter, fields.clone()));
    let report = args.view.read(inquiry, &query, &mut stats)?;
    if stats.left_out > 0 {
        let events = counted(stats.left_out, "event");
        warn!(
            "there are too many different values, and {events} with later ones are in no row; narrow it with filters"
        );
    }
    let rows = stats.rows().into_iter().take(args.top.unwrap_or(usize::MAX));
    print_and_conclude(&report, |output| match args.format {
        Format::Text => {
            let titles =
                ["count", "share"].into_iter().chain(fields.iter().map(|field| field.name())).chain(["first", "last"]);
            let titles = titles.chain(stats.can_exclude().then_some("to stop them")).map(str::to_uppercase).collect();
            output.write_all(table_of(titles, rows.map(|row| cells(&stats, row))).as_bytes())
        }
        Format::Json => { rows }.try_for_each(|row| writeln!(output, "{}", object(&stats, &fields, row))),
    })
}

fn cells(stats: &Stats, row: &Row) -> Vec<String> {
    let shown = |value: &Datum| match value {
        Datum::Null => String::new(),
        _ => value.as_str().map_or_else(|| to_safe_json(value), str::to_owned),
    };
    let counts = [row.count.to_string(), format!("{:.1}%", 100.0 * row.count as f64 / stats.total as f64)];
    let option = || stats.exclusion(row).map(|it| format!("--exclude {}", shell_word(&it))).unwrap_or_default();
    let cells = counts.into_iter().chain(row.values.iter().map(shown)).chain([row.first, row.last].map(short_time));
    cells.chain(stats.can_exclude().then(option)).collect()
}

/// With its members in the order of `--by`.
fn object(stats: &Stats, fields: &[Field], row: &Row) -> String {
    let more: [(&str, Datum); 3] =
        [("count", row.count.into()), ("first", rfc3339(row.first).into()), ("last", rfc3339(row.last).into())];
    let exclusion = stats.exclusion(row).map(|exclusion| ("exclude", exclusion.into()));
    let members = fields.iter().map(|field| field.name()).zip(row.values.iter().cloned()).chain(more).chain(exclusion);
    format!(
        "{{{}}}",
        members.map(|(name, value)| format!("\"{name}\":{}", to_safe_json(&value))).collect::<Vec<_>>().join(",")
    )
}

fn field(name: &str) -> Result<Field, &'static str> {
    match Field::named(&name.trim().to_ascii_lowercase()) {
        Some(Field::COUNT) => Err("each row has a count of its own; choose another field"),
        Some(Field::MORE | Field::FINDING) | None => Err(
            "events have no such field; try exe, user, event, class, path or remote, and see docs/events.md for all",
        ),
        Some(field) => Ok(field),
    }
}
