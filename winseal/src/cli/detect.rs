//! `winseal detect`.

use std::io::{self, IsTerminal, Stdout};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ColorChoice;
use tracing::warn;
use winseal_format::text::{counted, to_safe_json};
use winseal_verify::finding::Verdict;
use winseal_verify::report::FindingReport;
use winseal_verify::sink::RunIdentity;

use crate::cli::events::{EXIT_HELP, ViewArgs, conclude};
use crate::cli::output::{has_colour, print};
use crate::cli::{filters, progress, reading};
use crate::events::filter::Filter;
use crate::events::index::Query;
use crate::events::{Event, EventSink, Glance, Interest, Kind, Level};
use crate::export::feed::Fed;
use crate::export::output::Output;
use crate::export::printer::{self, Printer};
use crate::investigate::detect::{BUILT_IN, Detector, Outcome, Rules, Status};

const MATCHED: u8 = 5;
const HAS_INVALID_RULE: u8 = 2;
const WITHOUT_A_LOG: [&str; 2] = ["check", "print_rules"];

#[derive(clap::Args)]
#[command(after_help = format!("{EXIT_HELP} With --fail-on, it is {MATCHED} after such a match, unless the log is tampered."))]
#[command(mut_arg("dirs", |it| it.required(false).required_unless_present_any(WITHOUT_A_LOG)))]
#[command(mut_arg("key", |it| it.required(false).required_unless_present_any(WITHOUT_A_LOG)))]
pub struct Args {
    #[command(flatten)]
    log: reading::Args,
    /// A file of Sigma rules, or a folder with such files. Repeat for several. Without it, the built-in rules
    #[arg(long, value_name = "FILE|DIR")]
    rules: Vec<PathBuf>,
    /// Read no log, but say for each rule whether it can match. The exit status is 2 if one is invalid
    #[arg(long, conflicts_with = "follow")]
    check: bool,
    /// With --check, print one object a line
    #[arg(long, requires = "check")]
    json: bool,
    /// Print the built-in rules, to change them or to use them beside others
    #[arg(long, exclusive = true)]
    print_rules: bool,
    /// How to print the matches
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Whether to colour the text format. NO_COLOR turns `auto` off
    #[arg(long, value_name = "WHEN", default_value = "auto", alias = "colour")]
    color: ColorChoice,
    /// Fail if a rule of this level or a higher one matches
    #[arg(long, value_enum, value_name = "LEVEL")]
    fail_on: Option<Level>,
    /// Go on printing matches, and findings, as events arrive
    #[arg(long, short, conflicts_with = "until")]
    follow: bool,
    /// Keep in this file how far --follow has come, and go on from there
    #[arg(long, value_name = "FILE", requires = "follow")]
    cursor_file: Option<PathBuf>,
    #[command(flatten)]
    view: ViewArgs,
    #[command(flatten)]
    filters: filters::Args,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// One line a match, for people
    Text,
    /// One object a line: the event, with its rule
    Json,
    /// One alert a line, in the Elastic Common Schema
    Ecs,
}

/// Prints the matches among the events that pass a filter.
struct Alerts {
    filter: Filter,
    detector: Detector,
    printer: Printer<Stdout>,
    highest_level: Option<Level>,
}

pub fn run(args: &Args) -> Result<u8> {
    if args.print_rules {
        return print(BUILT_IN).map(|()| 0);
    } else if args.check {
        return check(&Rules::read(&args.rules)?.outcomes, args.json || args.format == Format::Json);
    }
    let is_terminal = io::stdout().is_terminal();
    let inquiry = args.log.inquiry(progress::bar().filter(|_| !args.follow && !is_terminal))?;
    let format = match args.format {
        Format::Text => printer::Format::Text { has_colour: has_colour(args.color, is_terminal) },
        Format::Json => printer::Format::Json,
        Format::Ecs => printer::Format::Ecs,
    };
    let (filter, mut printer) = (args.filters.filter(inquiry.request.period), Printer::new(io::stdout(), format));
    printer.is_prompt = is_terminal;
    let mut alerts = Alerts { filter, detector: detector(&args.rules)?, printer, highest_level: None };
    let verdict;
    if args.follow {
        (verdict, alerts) = args.view.follow(inquiry, args.cursor_file.as_deref(), alerts)?;
    } else {
        // A rule can ask about a parent, whose exec may be in any earlier segment.
        let report = args.view.read(inquiry, &Query::default(), &mut alerts)?;
        alerts.printer.flush()?;
        conclude(&report);
        verdict = report.verdict;
    }
    let has_failed = args.fail_on.is_some() && alerts.highest_level >= args.fail_on && verdict != Verdict::Tampered;
    Ok(if has_failed { MATCHED } else { verdict.exit_code() })
}

/// Warns of the rules that it leaves out.
pub fn detector(sources: &[PathBuf]) -> Result<Detector> {
    let rules = Rules::read(sources)?;
    let with_status = |status| rules.outcomes.iter().filter(move |outcome| outcome.status == status);
    with_status(Status::Invalid).for_each(|outcome| warn!("{outcome}"));
    if let count @ 1.. = with_status(Status::Unsupported).count() {
        warn!("left out as unsupported: {}; `winseal detect --check` says why", counted(count as u64, "rule"));
    }
    let detector = Detector::new(rules);
    ensure!(!detector.is_empty(), "none of the rules can match an event; `winseal detect --check` says why");
    Ok(detector)
}

fn check(outcomes: &[Outcome], as_json: bool) -> Result<u8> {
    let count = |status: Status| outcomes.iter().filter(|outcome| outcome.status == status).count();
    let line = |outcome: &Outcome| if as_json { to_safe_json(outcome) } else { outcome.to_string() } + "\n";
    print(&outcomes.iter().map(line).collect::<String>())?;
    if !as_json {
        let counts =
            [Status::Evaluable, Status::Unsupported, Status::Invalid].map(|it| format!("{} {}", count(it), it.name()));
        print(&(counts.join(", ") + "\n"))?;
    }
    Ok(if count(Status::Invalid) > 0 { HAS_INVALID_RULE } else { 0 })
}

impl EventSink for Alerts {
    #[inline]
    fn interest(&mut self, _: &RunIdentity, event: &Glance) -> Interest {
        match self.filter.may_match(event) {
            true => self.detector.interest(event),
            false => Interest::details_if(event.kind == Kind::Note),
        }
    }

    fn take(&mut self, run: &RunIdentity, event: &Event) -> io::Result<()> {
        if event.kind == Kind::Note {
            self.detector.take_note(run, event);
        } else if self.filter.matches(event) {
            for rule in self.detector.matches(run, event) {
                self.highest_level = self.highest_level.max(rule.level.or(Some(Level::Informational)));
                self.printer.print(run, event, Some(rule))?;
            }
        }
        Ok(())
    }
}

impl Fed for Alerts {
    fn start_from(&mut self, since: Option<i64>) {
        self.filter.period.since = since;
    }

    fn finding(&mut self, finding: &FindingReport) {
        self.printer.finding(finding);
    }

    fn flush(&mut self) -> io::Result<()> {
        self.printer.flush()
    }
}
