//! Vectors with several lanes, or with a sum of tags for each block.

use winseal::proto::opening::Opening;
use winseal::proto::pack::Tagging;
use winseal_tests::forge::{Author, Block, Folder};

use crate::agents::LIVE;
use crate::{START, Vectors, at, folder_of};

pub fn write(vectors: &mut Vectors) {
    lanes(vectors);
    block_tags(vectors);
}

fn open(vectors: &Vectors, lanes: u16, tagging: Tagging) -> Author {
    Author::open(
        Opening { lanes, tags: tagging as u8, ..Author::first_opening("web-1", START) },
        None,
        &vectors.auditor,
    )
}

fn lanes(vectors: &mut Vectors) {
    let mut running = open(vectors, 3, Tagging::Record);
    running.events(3).in_lane(1).events(3).heartbeat().rotate().in_lane(1).events(3).heartbeat();
    let second_segment = running.run.segments[1].milestone.clone().unwrap();
    let closed = running.clone().close().clone();
    vectors.add("three-lanes", &folder_of(&[&closed]), "intact", &[]);

    let changed = |author: &Author, change: &dyn Fn(&mut Author)| {
        let mut author = author.clone();
        change(&mut author);
        folder_of(&[&author])
    };
    let without_tail = |author: &mut Author| author.run.retain(|record| record.header.lane != 1 || record.seq() < 7);
    vectors.add("lane-cut", &changed(&closed, &without_tail), "tampered", &["missing", "unclosed"]);
    vectors.store("lane-cut-while-running", &changed(&running, &without_tail));
    vectors.expect(&format!("lane-cut-while-running {LIVE}"), "tampered", &["missing"]);
    let without_lane = |author: &mut Author| author.run.retain(|record| record.header.lane != 2);
    vectors.add("lane-dropped", &changed(&closed, &without_lane), "tampered", &["missing", "unclosed"]);
    let moved = |author: &mut Author| author.run.record_at((1, 2)).header.lane = 2;
    vectors.add("record-in-another-lane", &changed(&closed, &moved), "tampered", &["bad_tag", "missing"]);
    vectors.add("lanes-unclosed", &folder_of(&[&running]), "incomplete", &["unclosed"]);
    vectors.expect(&format!("lanes-unclosed {LIVE}"), "intact", &[]);
    let expired = changed(&closed, &|author| drop(author.run.segments.remove(0)));
    vectors.add("lanes-first-segment-expired", &expired, "incomplete", &["missing_start"]);
    vectors.expect(&format!("lanes-first-segment-expired --since {}", at(second_segment.time)), "intact", &[]);
}

fn block_tags(vectors: &mut Vectors) {
    let mut author = open(vectors, 1, Tagging::Block);
    let before_the_second_epoch = author.events(3).clone();
    let sound = folder_of(&[author.events(260).heartbeat().close()]);
    vectors.add("block-tags", &sound, "intact", &[]);

    let changed = |change: &dyn Fn(&mut Folder)| {
        let mut folder = sound.clone();
        change(&mut folder);
        folder
    };
    vectors.add("block-changed", &changed(&|folder| folder.runs[0].record(2).body[0] ^= 1), "tampered", &["bad_tag"]);
    let shortened = changed(&|folder| folder.runs[0].retain(|record| record.seq() != 2));
    vectors.add("block-without-a-record-and-its-tag", &shortened, "tampered", &["missing"]);
    // The sum is right, and both records are forged.
    let split = changed(&|folder| {
        let mut rival = folder.runs[0].record(2).clone();
        (rival.header.pid, folder.runs[0].record(2).header.pid) = (99, 101);
        folder.runs[0].record_lists().find(|records| records[0].seq() == 1).unwrap().push(rival);
    });
    vectors.add("block-with-changes-that-cancel", &split, "tampered", &["bad_tag"]);
    let truncated = changed(&|folder| folder.runs[0].push(Block::Raw(1, vec![0, 0, 0])));
    vectors.add("block-without-a-sum", &truncated, "tampered", &["damaged"]);

    let mut restored = before_the_second_epoch;
    vectors.store("block-tags-restored", &folder_of(&[restored.events(270).heartbeat().close()]));
    vectors.expect("block-tags block-tags-restored", "incomplete", &["fork"]);
}
