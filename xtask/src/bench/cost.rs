//! `cargo xtask bench [JOB...]`: how much each recorder slows a workload.

use anyhow::{Context, Result};

use crate::bench::auditd::Audit;
use crate::bench::jobs::{Job, Workshop};
use crate::bench::usage::Meter;
use crate::bench::{Spread, account_for, bpftrace, floor, plot};
use crate::rig::Rig;
use crate::tools::debian_packages;

const ROUNDS: usize = 9;
/// The other recorders take far longer, and differ by far more than the noise.
const ROUNDS_A_PEER_ROUND: usize = 4;
/// The loop is cut by this for them, or one run would take minutes.
const PEER_LOOP_DIVISOR: u64 = 20;
pub const RECORDERS: [&str; 5] = ["empty program", "winseal", "winseal, 10 ms", "bpftrace", "auditd"];
/// What is left of the cost when the window is not short.
const UNHURRIED: [&str; 2] = ["--sweep-interval", "10ms"];

/// One run of a job under a recorder.
#[derive(Default)]
pub struct Outcome {
    /// For one of the job's operations.
    pub nanoseconds: f64,
    /// Percent of a core, for each of the recorder's processes.
    pub cpu: Vec<f64>,
    pub records: u64,
    pub lost: u64,
    pub bytes: u64,
}

struct Round {
    bare: f64,
    /// In the order of [`RECORDERS`], as far as they ran.
    outcomes: Vec<Outcome>,
}

pub fn run(names: &[&str]) -> Result<()> {
    let find = |name: &&str| {
        let job = Job::ALL.into_iter().find(|job| job.name() == *name);
        job.with_context(|| format!("{name} is neither a benchmark nor a job: {:?}", Job::ALL.map(Job::name)))
    };
    let jobs = if names.is_empty() { Job::ALL.to_vec() } else { names.iter().map(find).collect::<Result<_>>()? };
    debian_packages(&["bpftrace", "curl"])?;
    let (workshop, audit) = (Workshop::set_up()?, Audit::claim()?);
    println!(
        "median (lowest to highest) of {ROUNDS} rounds, {} for bpftrace and auditd",
        ROUNDS.div_ceil(ROUNDS_A_PEER_ROUND)
    );

    let mut slowdowns = Vec::new();
    for job in jobs {
        workshop.time(job, job.usual_count())?;
        let rounds =
            (0..ROUNDS).map(|number| round(&workshop, job, (number % ROUNDS_A_PEER_ROUND == 0).then_some(&audit)));
        slowdowns.push((job, report(job, &rounds.collect::<Result<Vec<_>>>()?)));
    }
    let of_the_paper: Vec<_> = slowdowns.iter().filter(|(job, _)| Job::OF_THE_PAPER.contains(job)).collect();
    if of_the_paper.len() == Job::OF_THE_PAPER.len() {
        let mean = |recorder: usize| of_the_paper.iter().map(|(_, all)| all[recorder].median).sum::<f64>() / 4.0;
        let (winseal, unhurried, auditd) = (mean(1), mean(2), mean(4));
        println!(
            "\nthe paper's four, mean slowdown: {winseal:.1}%, which is {:.1}% of auditd's",
            100.0 * winseal / auditd
        );
        println!("  with {}: {unhurried:.1}%", UNHURRIED.join(" "));
    }
    plot::slowdowns(&slowdowns)
}

fn round(workshop: &Workshop, job: Job, peers: Option<&Audit>) -> Result<Round> {
    let time = || workshop.time(job, job.usual_count());
    let with_floor = || floor::attach().and_then(|_attached| time());
    let (calls, peer_count) = match job {
        Job::Loop(processes) => (processes as u64 * job.usual_count(), job.usual_count() / PEER_LOOP_DIVISOR),
        _ => (job.usual_count(), job.usual_count()),
    };
    let sealed = |options: &[&str]| {
        let rig = Rig::start()?;
        let agent = workshop.cgroup.record(&rig, options)?;
        let meter = Meter::start(&[&agent, &rig.server])?;
        let (nanoseconds, cpu) = (time()?, meter.percents()?);
        agent.stop()?;
        let (records, lost) = account_for(&rig, calls)?;
        anyhow::Ok(Outcome { nanoseconds, cpu, records, lost, bytes: rig.stored_bytes()? })
    };

    let (bare_before, floor_before) = (time()?, with_floor()?);
    let (usual, floor_after, bare_after) = (sealed(&[])?, with_floor()?, time()?);
    let floor = Outcome { nanoseconds: floor_before.midpoint(floor_after), ..Outcome::default() };
    let mut outcomes = vec![floor, usual, sealed(&UNHURRIED)?];
    if let Some(audit) = peers {
        outcomes.push(bpftrace::record(&workshop.cgroup, || workshop.time(job, peer_count))?);
        outcomes.push(audit.record(|| workshop.time(job, peer_count))?);
    }
    Ok(Round { bare: bare_before.midpoint(bare_after), outcomes })
}

/// Returns each recorder's slowdown in percent.
fn report(job: Job, rounds: &[Round]) -> Vec<Spread> {
    let sealed = || rounds.iter().map(|round| &round.outcomes[1]);
    let rate = sealed().map(|run| run.records as f64 * 1e6 / (run.nanoseconds * job.usual_count() as f64));
    println!("\n{}: unrecorded, ns an operation {}", job.name(), Spread::of(rounds.iter().map(|round| round.bare)));
    println!("  winseal makes {} thousand records a second", Spread::of(rate));
    let row = |(recorder, name): (usize, &str)| {
        let runs = || rounds.iter().filter_map(|round| Some((round, round.outcomes.get(recorder)?)));
        let added = |(round, run): (&Round, &Outcome)| run.nanoseconds - round.bare;
        let slowdown = Spread::of(runs().map(|run| 100.0 * added(run) / run.0.bare));
        print!("  {name:<14} slower by % {slowdown:<24}");
        if matches!(job, Job::Loop(_)) {
            let ratios = runs().map(|run| added(run) / added((run.0, &run.0.outcomes[0])));
            print!(" adds ns {:<24} times the floor {:<22}", Spread::of(runs().map(added)), Spread::of(ratios));
        }
        if recorder > 0 {
            let total = |part: fn(&Outcome) -> u64| runs().map(|(_, run)| part(run)).sum::<u64>();
            let (records, lost) = (total(|run| run.records), total(|run| run.lost));
            let processes = 0..rounds[0].outcomes[recorder].cpu.len();
            let cpu: Vec<_> =
                processes.map(|process| Spread::of(runs().map(|(_, run)| run.cpu[process])).median).collect();
            let bytes = total(|run| run.bytes) as f64 / records as f64;
            print!(" lost {lost} of {}, {bytes:.1} bytes a record, % of a core {cpu:.0?}", records + lost);
        }
        println!();
        slowdown
    };
    RECORDERS.into_iter().enumerate().map(row).collect()
}
