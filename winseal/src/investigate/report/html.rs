//! Lays the page out. The template escapes all text, and the page's policy lets nothing but its own script run.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use winseal_format::sha256;
use winseal_format::text::{counted, human_duration, human_size, printable, short_time, time_to_the_millisecond};
use winseal_verify::finding::Verdict;
use winseal_verify::period::Period;
use winseal_verify::report::{Report, UNVERIFIED_RUNS};

use crate::events::Secrets;
use crate::investigate::report::losses::Owner;
use crate::investigate::report::moments::{Cause, Moment};
use crate::investigate::report::parts::{left_out, search_box};
use crate::investigate::report::timeline::Axis;
use crate::investigate::report::{Page, logins};
use crate::investigate::tree::{Branch, CUT};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("search.js");
/// Of each table, so that a browser can still open it.
const MAX_ROWS: usize = 20_000;
const MAX_INDENT: usize = 24;

impl Page {
    pub fn render(&self, report: &Report, secrets: Secrets, now: i64) -> String {
        let hash = |text: &str| format!("'sha256-{}'", BASE64_STANDARD.encode(sha256(text.as_bytes())));
        let policy =
            format!("default-src 'none'; base-uri 'none'; style-src {}; script-src {}", hash(STYLE), hash(SCRIPT));
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content=(policy);
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { "winseal report: " (report.verdict.name()) }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    (verdict(report, self.period))
                    (findings(report))
                    @if !self.losses.rows.is_empty() { (self.losses()) }
                    (self.timelines(report))
                    (self.matches.section())
                    (self.moments())
                    (logins::section(self.sessions.matching().collect()))
                    (self.notable.of_people())
                    (self.processes())
                    (self.connections())
                    (self.notable.of_applications())
                    footer {
                        "Made by winseal " (env!("CARGO_PKG_VERSION")) " at " (short_time(now)) ". Times are UTC, by each host's clock. "
                        @if secrets == Secrets::Masked { "In commands, *** hides what looked like a secret. " }
                        "This page is not sealed: to check it, run " code { "winseal verify" } " on the log."
                    }
                    script { (PreEscaped(SCRIPT)) }
                }
            }
        };
        page.into_string()
    }

    fn losses(&self) -> Markup {
        let mut rows: Vec<_> = self
            .losses
            .rows
            .iter()
            .map(|((host, owner), tally)| {
                let (order, by, name) = match owner {
                    Owner::Cgroup(path) => (0, "cgroup", printable(path)),
                    Owner::User(uid) => (1, "user", uid.to_string()),
                    Owner::Class(class) => (2, "class", printable(class)),
                };
                (host, order, by, name, tally)
            })
            .collect();
        rows.sort_by_key(|(host, order, .., tally)| (*host, *order, std::cmp::Reverse(tally.count)));
        html! {
            section #losses {
                h2 { "Whose events were lost" }
                p { "When room runs short, those who use the most lose first. So a host's first cgroup is usually the one that flooded it." }
                div.scroll.tall { table {
                    thead { tr { th { "First at" } th { "Last at" } th { "Host" } th { "By" } th { "Whose" } th.number { "Events" } } }
                    tbody {
                        @for (host, _, by, name, tally) in rows {
                            tr {
                                td.time { (time_to_the_millisecond(tally.first)) }
                                td.time { (time_to_the_millisecond(tally.last)) }
                                td.word { (host) }
                                td.word { (by) }
                                td.recorded { (name) }
                                td.number { (tally.count) }
                            }
                        }
                    }
                } }
                (left_out(self.losses.left_out, "--host or --since"))
            }
        }
    }

    fn timelines(&self, report: &Report) -> Markup {
        let axis = Axis::of(report);
        html! {
            section #timeline {
                h2 { "Timeline" }
                p.legend {
                    @for (class, name) in [("covered", "recorded"), ("gap", "no agent ran"), ("lossy", "loss"), ("incomplete", "not vouched for"), ("tampered", "damage"), ("moment", "a moment below"), ("activity", "events")] {
                        span { i.(class) {} (name) }
                    }
                }
                @for host in &report.hosts {
                    div.host {
                        div { b { (host.host) } " " (badge(host.verdict)) br; small { (counted(host.records, "record")) ", " (counted(host.runs as u64, "run")) } }
                        div {
                            @if let Some(axis) = &axis { (axis.strip(host, report, self.activity.get(&host.host), &self.moments)) }
                            details {
                                summary { "Chain, policy and end" }
                                pre { (host) }
                            }
                        }
                    }
                }
                @if let Some(Axis { from, to }) = axis {
                    div.host { div {} div.axis {
                        span { (time_to_the_millisecond(from)) }
                        span { (human_duration(to.saturating_sub(from))) }
                        span { (time_to_the_millisecond(to)) }
                    } }
                }
            }
        }
    }

    fn moments(&self) -> Markup {
        let all = self
            .moments
            .found
            .iter()
            .flat_map(|((host, cause), alike)| alike.values().map(move |moment| (host, *cause, moment)));
        let mut all: Vec<(&String, Cause, &Moment)> = all.collect();
        all.sort_by_key(|(_, _, moment)| moment.time);
        let (usual, grave): (Vec<_>, Vec<_>) = all.into_iter().partition(|(_, cause, _)| *cause == Cause::RootProgram);
        let table = |rows: &[(&String, Cause, &Moment)]| {
            html! {
                div.scroll { table {
                    thead { tr { th { "First at" } th { "Host" } th { "Moment" } th.number { "Pid" } th { "What" } th.number { "Times" } } }
                    tbody {
                        @for (host, cause, moment) in rows.iter().take(MAX_ROWS) {
                            tr {
                                td.time title={ "event " (moment.event) } { (time_to_the_millisecond(moment.time)) }
                                td.word { (host) }
                                td.word { (cause.title()) }
                                td.number { @if let Some(pid) = moment.pid { (pid) } }
                                td.recorded { (printable(&moment.what)) }
                                td.number { (moment.count) }
                            }
                        }
                    }
                } }
                (left_out(rows.len().saturating_sub(MAX_ROWS) as u64, "--host or --since"))
            }
        };
        html! {
            section #moments {
                h2 { "From when the log may be worthless" }
                p { "Root can forge records from then on, but not earlier ones. Each of these could have been that moment; most are ordinary administration." }
                @if grave.is_empty() { p.none { "No process became root, loaded code into the kernel or touched the agent." } } @else { (table(&grave)) }
                @if !usual.is_empty() {
                    details { summary { (counted(usual.len() as u64, "program")) " ran as root" } (table(&usual)) }
                }
            }
        }
    }

    fn processes(&self) -> Markup {
        let branches = self.family.branches();
        let hosts =
            branches[..branches.len().min(MAX_ROWS)].chunk_by(|one, other| one.member.host == other.member.host);
        html! {
            section #processes {
                h2 { "Processes" }
                (search_box("Search by command, pid, user or container"))
                div.scroll.tall { table {
                    thead { tr { th { "Started" } th.number { "Pid" } th { "Command" } th { "User" } th { "End" } } }
                    @for of_host in hosts {
                        tbody {
                            tr.group data-depth="-1" { th colspan="5" { (of_host[0].member.host) } }
                            @for Branch { depth, member, .. } in of_host {
                                tr data-depth=(depth) {
                                    td.time { (member.began.map_or_else(|| "earlier".to_owned(), time_to_the_millisecond)) }
                                    td.number title={ "process " (member.process) } { (member.pid) }
                                    td.recorded { div.branch { span.indent { ("\u{2502} ".repeat(MAX_INDENT.min(*depth))) } span { (member.what()) } } }
                                    td.word { (member.who()) }
                                    td.word.failed[member.signal.is_some() || member.status > Some(0)] { (member.fate()) }
                                }
                            }
                        }
                    }
                } }
                (left_out(branches.len().saturating_sub(MAX_ROWS) as u64, "--host, --since or a filter"))
                @if self.family.is_cut { p.failed { (CUT) } }
            }
        }
    }

    fn connections(&self) -> Markup {
        html! {
            section #connections {
                h2 { "Connections" }
                @if self.connections.rows.is_empty() { p.none { "No program used the network." } } @else {
                    (search_box("Search by address, program or container"))
                    div.scroll.tall { table {
                        thead { tr {
                            th { "First at" } th { "Host" } th { "Program" } th { "Protocol" } th { "Peer" }
                            @for title in ["Times", "Failed", "Sent", "Received"] { th.number { (title) } }
                        } }
                        tbody {
                            @for (parties, traffic) in &self.connections.rows {
                                tr data-depth="0" {
                                    td.time title={ "last at " (time_to_the_millisecond(traffic.last)) } { (time_to_the_millisecond(traffic.first)) }
                                    td.word { (parties.host) }
                                    td.recorded { (printable(&parties.exe)) @if let Some(name) = &parties.container { " in " (printable(name)) } }
                                    td.word { (parties.protocol) }
                                    td.word { (if parties.is_incoming { "from " } else { "to " }) (parties.peer) }
                                    td.number { (traffic.count) }
                                    td.number { (traffic.failed) }
                                    td.number { (human_size(traffic.sent)) }
                                    td.number { (human_size(traffic.received)) }
                                }
                            }
                        }
                    } }
                    (left_out(self.connections.left_out, "--host or --since"))
                }
            }
        }
    }
}

fn verdict(report: &Report, period: Period) -> Markup {
    let is_acknowledged = report.findings.iter().any(|finding| finding.acknowledged.is_some());
    let meaning = match report.verdict {
        _ if report.has_unverified_runs => UNVERIFIED_RUNS,
        Verdict::Intact if is_acknowledged => "Every record checks, and each finding has been looked into.",
        Verdict::Intact => "Every record checks, and none is missing from the time that the log covers.",
        Verdict::Lossy => "The log is whole, but says that some events went unrecorded.",
        Verdict::Incomplete => {
            "The records that are here check, but something cannot be vouched for. A cut log looks like a crash."
        }
        Verdict::Tampered => {
            "Something was changed, removed, added or replayed. What follows shows only the records that check."
        }
    };
    html! {
        header.(report.verdict.name()) {
            small { "winseal report" }
            h1 { "Verdict: " (report.verdict.name()) }
            p { (meaning) }
            p { (counted(report.records, "record")) " of " (counted(report.hosts.len() as u64, "host")) ", " (counted(report.lost, "event")) " lost, " (counted(report.findings.len() as u64, "finding")) }
            (periods(report, period))
            @for grounds in report.rests_on.chunk_by(|one, other| one.on == other.on) {
                p { "On " (grounds[0].on.words()) ":" }
                ul .rests-on { @for ground in grounds { li { (ground.what) } } }
            }
            @if !report.not_checked.is_empty() {
                p { "Not checked:" }
                ul #not-checked { @for entry in &report.not_checked { li { (entry.what) " (verify " code { (entry.how) } ")" } } }
            }
        }
    }
}

/// The period that was asked for, beside the part of it between the log's first and last records.
fn periods(report: &Report, asked: Period) -> Markup {
    let covered = Axis::of(report)
        .map(|Axis { from, to }| (from.max(asked.since.unwrap_or(from)), to.min(asked.until.unwrap_or(to))));
    let or = |time: Option<i64>, open_end: &str| time.map_or_else(|| open_end.to_owned(), short_time);
    html! {
        p #period {
            "Asked for: "
            @if asked == Period::default() { "the whole log" } @else { (or(asked.since, "the log's start")) " to " (or(asked.until, "its end")) }
            ". Covered: "
            @match covered.filter(|(from, to)| from <= to) {
                Some((from, to)) => { (short_time(from)) " to " (short_time(to)) "." }
                None => { "none of it." }
            }
        }
    }
}

fn findings(report: &Report) -> Markup {
    let mut findings: Vec<_> = report.findings.iter().collect();
    findings.sort_by_key(|finding| (finding.acknowledged.is_some(), std::cmp::Reverse(finding.verdict)));
    html! {
        @if !findings.is_empty() {
            section #findings {
                h2 { "Findings" }
                div.scroll.tall { table {
                    thead { tr { th { "Near" } th { "Host" } th { "Verdict" } th { "Where" } th { "What" } } }
                    tbody {
                        @for finding in findings.iter().take(MAX_ROWS) {
                            tr title={ "finding " (finding.id) } {
                                td.time { (finding.nanoseconds().map(time_to_the_millisecond).unwrap_or_default()) }
                                td.word { (printable(finding.host.as_deref().unwrap_or_default())) }
                                td { (badge(finding.verdict)) }
                                td.word {
                                    @if let Some(run) = finding.run { "run " (run) }
                                    @if let Some(lane @ 1..) = finding.lane { ", lane " (lane) }
                                    @if let (Some(first), Some(last)) = (finding.first_seq, finding.last_seq) {
                                        @if first == last { ", record " (first) } @else { ", records " (first) " to " (last) }
                                    }
                                }
                                td {
                                    (printable(&finding.message))
                                    @if let Some(known) = &finding.acknowledged { br; small { (printable(&format!("Acknowledged by {}: {}", known.by, known.reason))) } }
                                }
                            }
                        }
                    }
                } }
                (left_out(findings.len().saturating_sub(MAX_ROWS) as u64, "--host"))
            }
        }
    }
}

fn badge(verdict: Verdict) -> Markup {
    html! { span.badge.(verdict.name()) { (verdict.name()) } }
}
