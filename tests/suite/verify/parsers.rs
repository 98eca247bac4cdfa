//! Seeded mutations of sound input: the quick cousin of the fuzz targets.

use winseal::events::read::Inquiry;
use winseal::files::age_keys::read_identities;
use winseal::files::folders::location_of;
use winseal_tests::parsers::{ALL, samples};
use winseal_tests::{Scratch, vectors};
use winseal_verify::request::Request;

fn mutate(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    for _ in 0..random.usize(1..4) {
        let start = random.usize(..=bytes.len());
        let stretch = start..bytes.len().min(start + [1, 1, 2, 8, 200][random.usize(..5)]);
        match random.u8(..5) {
            0 => drop(bytes.drain(stretch)),
            1 => drop(bytes.splice(start..start, bytes[stretch].to_vec())),
            2 => bytes[stretch].fill([0, 0x7f, 0xff][random.usize(..3)]),
            _ => bytes[stretch].iter_mut().for_each(|byte| *byte ^= 1 << random.u8(..8)),
        }
    }
}

#[test]
fn no_parser_panics_on_mutated_input() {
    let (samples, mut random) = (samples(&vectors()), fastrand::Rng::with_seed(1));
    for (name, parse) in ALL {
        let own: Vec<&Vec<u8>> = samples.iter().filter(|(parser, _)| *parser == name).map(|(_, bytes)| bytes).collect();
        for sample in own.iter().cycle().take(10_000) {
            let mut bytes = (*sample).clone();
            mutate(&mut bytes, &mut random);
            assert!(std::panic::catch_unwind(|| parse(&bytes)).is_ok(), "{name}: {}", hex::encode(&bytes));
        }
    }
}

#[test]
fn no_change_to_a_segment_of_a_closed_log_passes_for_intact() {
    ["synthetic", "format-2"].into_iter().for_each(change_segments_of);
}

fn change_segments_of(set: &str) {
    let (scratch, mut random, set) = (Scratch::default(), fastrand::Rng::with_seed(2), vectors().join(set));
    scratch.shell(&format!("cp -r {} log", set.join("three-runs").display())).success();
    let identities = read_identities(&[set.join("auditor.key")]).unwrap();
    let (inquiry, segments) = (
        Inquiry::from(Request { paths: vec![location_of(scratch.path("log"))], identities, ..Request::default() }),
        scratch.log("log").segments(),
    );
    for path in segments.iter().cycle().take(500) {
        let original = std::fs::read(path).unwrap();
        let mut changed = original.clone();
        mutate(&mut changed, &mut random);
        std::fs::write(path, &changed).unwrap();
        let status = inquiry.verify(None).unwrap().verdict.exit_code();
        assert!(if changed == original { status == 0 } else { [1, 3].contains(&status) }, "{}", hex::encode(&changed));
        std::fs::write(path, original).unwrap();
    }
}
