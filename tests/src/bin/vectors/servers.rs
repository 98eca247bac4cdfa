//! Vectors that are a server's store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use winseal::events::read::Inquiry;
use winseal::files::age_keys::read_identities;
use winseal::files::folders::location_of;
use winseal::server::retention::prune::{Plan, Policy};
use winseal::server::store::node_folder::NodeFolder;
use winseal::server::store::root::{self as store_root, Quotas};
use winseal::ssh::keys::generate;
use winseal::ssh::manifest_key::signer_for;
use winseal_format::manifest::{Cursor, Entry, Signer, part_name};
use winseal_format::secret::SigningSeed;
use winseal_tests::forge::Run;
use winseal_verify::request::Request;

use crate::{HOUR, START, Vectors, edit, files, folder_of};

const SIGNED: &str = "--server-key server.pub";

struct Store {
    vault: Arc<store_root::Store>,
    node: NodeFolder,
}

pub fn write(vectors: &mut Vectors) {
    let secrets = tempfile::tempdir().unwrap();
    let key = secrets.path().join("server.key");
    std::fs::write(vectors.root.join("server.pub"), generate(&key, &[1; 32]).unwrap() + "\n").unwrap();
    std::fs::write(
        vectors.root.join("other-server.pub"),
        generate(&key.with_extension("other"), &[2; 32]).unwrap() + "\n",
    )
    .unwrap();
    let auditor = vectors.auditor.clone();
    let [first, second, third] = vectors.three_runs("web-1");
    folder_of(&[&first, &second, &third]).write(&secrets.path().join("web"), &vectors.auditor);
    let (segments, root) = (files(&secrets.path().join("web"), "wseg"), vectors.root.clone());
    // The store of a server that was sent these segments, with the others of `backlog` announced first.
    let open = |name: &str, backlog: &[usize], sent: &[usize]| {
        let store = Store::open(&root.join(name), signer_for(&key).unwrap());
        let announced =
            backlog.iter().map(|which| (name_of(&segments[*which]), segments[*which].metadata().unwrap().len()));
        if !backlog.is_empty() {
            store.node.note_backlog(&announced.collect::<Vec<_>>()).unwrap();
        }
        sent.iter().for_each(|which| store.send(&segments[*which]));
        store
    };
    let whole = |name: &str| open(name, &[], &[0, 1, 2, 3, 4]);
    let mut expect = |arguments: &str, verdict, findings: &[&str]| {
        vectors.expect(&format!("{arguments} {SIGNED}"), verdict, findings)
    };

    let store = whole("store");
    std::fs::write(root.join("store.checkpoint"), checkpoint_of(&store.vault.path, &root)).unwrap();
    expect("store --checkpoint store.checkpoint", "intact", &[]);
    open("store-rolled-back", &[], &[0, 1, 2, 3]);
    expect("store-rolled-back", "intact", &[]);
    expect("store-rolled-back --checkpoint store.checkpoint", "tampered", &["rolled_back"]);
    // What was seen of the store's own manifest counts by itself.
    let seen = std::fs::read_to_string(root.join("store.checkpoint")).unwrap();
    let of_the_store = format!("winseal checkpoint 1, manifests: 1\n{}\n", seen.lines().nth(1).unwrap());
    std::fs::write(root.join("top.checkpoint"), of_the_store).unwrap();
    expect("store-rolled-back --checkpoint top.checkpoint", "tampered", &["rolled_back"]);

    open("store-with-a-backlog", &[1, 3], &[0, 2, 4]);
    expect("store-with-a-backlog", "incomplete", &["backlog"]);
    open("store-awaiting-the-newest-run", &[4], &[0, 1, 2, 3]);
    expect("store-awaiting-the-newest-run", "incomplete", &["backlog"]);
    for (name, before, awaited, after) in
        [("store-awaiting-a-segment", 0..1, 1, 2..5), ("store-awaiting-a-run", 0..3, 3, 4..5)]
    {
        let store = open(name, &[], &Vec::from_iter(before));
        store.node.open(&name_of(&segments[awaited])).unwrap();
        segments[after].iter().for_each(|segment| store.send(segment));
        expect(name, "incomplete", &["backlog"]);
    }
    let store = open("store-pruned-of-a-run-that-never-came", &[3], &[0, 1, 2]);
    store.prune();
    store
        .vault
        .manifest(Some(&store.node.folder))
        .unwrap()
        .lock(|_| {})
        .unwrap()
        .append(&[Entry::Retention { chain: first.run.opening.digest(), run: 2, index: 1, policy: "" }])
        .unwrap()
        .sync()
        .unwrap();
    store.send(&segments[4]);
    expect("store-pruned-of-a-run-that-never-came", "incomplete", &["missing_start"]);
    open("store-with-a-segment-withheld", &[], &[0, 2, 3, 4]);
    expect("store-with-a-segment-withheld", "tampered", &["missing"]);

    std::fs::remove_file(whole("store-without-its-first-segment").segment(0)).unwrap();
    expect("store-without-its-first-segment", "tampered", &["missing_start", "vanished"]);
    std::fs::remove_file(whole("store-without-its-last-run").segment(4)).unwrap();
    expect("store-without-its-last-run", "incomplete", &["vanished"]);
    edit(&whole("store-with-a-longer-segment").segment(4), |file| file.push(0));
    expect("store-with-a-longer-segment", "tampered", &["altered", "damaged"]);
    let store = whole("store-with-a-segment-encrypted-anew");
    // age pads its headers at random.
    let anew = std::iter::repeat_with(|| {
        folder_of(&[&third]).write(&secrets.path().join("anew"), &vectors.auditor);
        std::fs::read(&files(&secrets.path().join("anew"), "wseg")[0]).unwrap()
    });
    edit(&store.segment(4), |file| *file = anew.into_iter().find(|anew| anew.len() == file.len()).unwrap());
    let mut expect = |arguments: &str, verdict, findings: &[&str]| {
        vectors.expect(&format!("{arguments} {SIGNED}"), verdict, findings)
    };
    expect("store-with-a-segment-encrypted-anew", "tampered", &["altered"]);
    let store = open("store-with-a-misnamed-segment", &[], &[0, 1, 2, 3]);
    store.send_as(&segments[3], &name_of(&segments[4]));
    expect("store-with-a-misnamed-segment", "tampered", &["altered"]);
    let store = open("store-with-an-unlisted-segment", &[], &[0, 1, 2, 3]);
    std::fs::copy(&segments[4], store.folder().join(name_of(&segments[4]))).unwrap();
    expect("store-with-an-unlisted-segment", "incomplete", &["unlisted"]);

    let store = whole("store-without-a-host");
    let gone = NodeFolder::connect(store.vault.clone(), "db-1", &[2; 32], "", "").unwrap().folder;
    NodeFolder::connect(store.vault.clone(), "db-2", &[3; 32], "", "").unwrap();
    std::fs::remove_dir_all(store.vault.path.join(gone)).unwrap();
    expect("store-without-a-host", "tampered", &["vanished"]);
    expect("store-without-a-host --host web-*", "intact", &[]);
    std::fs::remove_file(whole("store-without-its-manifest").vault.path.join(part_name(0))).unwrap();
    expect("store-without-its-manifest", "incomplete", &["bad_manifest"]);
    let top = whole("store-whose-manifest-was-cut").vault.path.join(part_name(0));
    edit(&top, |file| file.truncate(file.len() - 1));
    expect("store-whose-manifest-was-cut", "incomplete", &["unlisted"]);
    let store = whole("store-with-an-unsigned-folder");
    std::fs::create_dir(store.vault.path.join("copy")).unwrap();
    std::fs::write(store.vault.path.join("copy/node.pub"), "").unwrap();
    std::fs::copy(&segments[0], store.vault.path.join("copy").join(name_of(&segments[0]))).unwrap();
    expect("store-with-an-unsigned-folder", "incomplete", &["bad_manifest"]);
    expect("three-runs", "incomplete", &["bad_manifest"]);

    let next_part = |name: &str, signer: &Signer, change: fn(&mut Cursor, &mut Vec<u8>)| {
        let path = whole(name).vault.path.clone();
        let mut cursor = winseal::files::manifest::read(&path, |_, _, _| {}).unwrap().unwrap().end.next_part();
        change(&mut cursor, &mut vec![0; 100]);
        let mut part = cursor.write(".", signer, 0, &[Entry::Release { name: "case" }]);
        change(&mut cursor, &mut part);
        std::fs::write(path.join(part_name(1)), part).unwrap();
    };
    let genuine = signer_for(&key).unwrap();
    next_part("manifest-in-two-parts", &genuine, |_, _| {});
    expect("manifest-in-two-parts", "intact", &[]);
    next_part("manifest-with-a-break", &genuine, |cursor, _| cursor.hash[0] ^= 1);
    expect("manifest-with-a-break", "tampered", &["bad_manifest"]);
    next_part("manifest-with-damage", &genuine, |_, part| part[20] ^= 1);
    expect("manifest-with-damage", "incomplete", &["bad_manifest"]);
    next_part("manifest-with-a-wrong-signature", &genuine, |_, part| {
        let end = part.len() - 4;
        part[end - 20] ^= 1;
        let checksum = crc32fast::hash(&part[8..end]);
        part.splice(end.., checksum.to_le_bytes());
    });
    expect("manifest-with-a-wrong-signature", "tampered", &["bad_manifest"]);
    let borrowed = Signer::new(&SigningSeed([9; 32]), |_| Ok::<_, ()>(genuine.certificate.clone())).unwrap();
    next_part("manifest-with-a-borrowed-certificate", &borrowed, |_, _| {});
    expect("manifest-with-a-borrowed-certificate", "tampered", &["bad_manifest"]);
    next_part("manifest-with-two-signers", &signer_for(&key.with_extension("other")).unwrap(), |_, _| {});
    expect("manifest-with-two-signers", "incomplete", &["bad_manifest"]);
    expect("manifest-with-two-signers --server-key other-server.pub", "intact", &[]);

    let path = whole("manifest-of-two-subjects").vault.path.clone();
    let end = winseal::files::manifest::read(&path, |_, _, _| {}).unwrap().unwrap().end;
    std::fs::write(path.join(part_name(1)), end.next_part().write("other", &genuine, 0, &[])).unwrap();
    expect("manifest-of-two-subjects", "tampered", &["bad_manifest"]);
    let path = whole("manifest-with-a-renumbered-part").vault.path.clone();
    std::fs::write(path.join(part_name(0)), Cursor::start_of(7).write(".", &genuine, 0, &[])).unwrap();
    expect("manifest-with-a-renumbered-part", "tampered", &["bad_manifest"]);

    // The administrator starts a host's manifest anew, without the last run, and calls the old one trimmed.
    let store = open("manifest-falsely-trimmed", &[], &[]);
    let (folder, trimmed) = (store.folder(), [Entry::Trimmed { first_part: 1 }]);
    std::fs::write(folder.join(part_name(1)), Cursor::start_of(1).write(&store.node.folder, &genuine, 0, &trimmed))
        .unwrap();
    std::fs::remove_file(folder.join(part_name(0))).unwrap();
    let store = Store::open(&store.vault.path, signer_for(&key).unwrap());
    segments[..4].iter().for_each(|segment| store.send(segment));
    let seen = std::fs::read_to_string(root.join("store.checkpoint")).unwrap();
    std::fs::write(
        root.join("host.checkpoint"),
        format!("winseal checkpoint 1, manifests: 1\n{}\n", seen.lines().last().unwrap()),
    )
    .unwrap();
    expect("manifest-falsely-trimmed --checkpoint host.checkpoint", "tampered", &["rolled_back"]);

    // Segments of the first run, after the host has had its way with them.
    let spoilt = |change: &dyn Fn(&mut Run)| {
        let mut folder = folder_of(&[&first]);
        change(&mut folder.runs[0]);
        folder.write(&secrets.path().join("spoilt"), &auditor);
        files(&secrets.path().join("spoilt"), "wseg")
    };
    let around_a_gap = |name: &str, segments: Vec<PathBuf>| {
        let store = open(name, &[], &[]);
        store.send(&segments[0]);
        store.node.open(&name_of(&segments[1])).unwrap();
        store.send(&segments[2]);
    };
    around_a_gap("record-removed-before-a-backlog", spoilt(&|run| run.retain(|record| record.seq() != 5)));
    expect("record-removed-before-a-backlog", "tampered", &["backlog", "missing"]);
    around_a_gap("no-heartbeat-after-a-backlog", spoilt(&|run| run.cut(16)));
    expect("no-heartbeat-after-a-backlog --live --max-heartbeat-age 200y", "incomplete", &["backlog", "unclosed"]);
    let store = open("note-removed-after-a-prune", &[], &[0]);
    store.prune();
    spoilt(&|run| run.retain(|record| record.seq() != 8))[1..].iter().for_each(|segment| store.send(segment));
    expect("note-removed-after-a-prune", "incomplete", &["missing_start"]);

    for (name, count) in [("store-pruned-within-a-run", 1), ("store-pruned-of-a-run", 3)] {
        let store = open(name, &[], &Vec::from_iter(0..count));
        store.prune();
        segments[count..].iter().for_each(|segment| store.send(segment));
        vectors.expect(&format!("{name} {SIGNED}"), "intact", &[]);
        vectors.expect(name, "incomplete", &["bad_head", "missing_start"]);
    }
    vectors.expect(
        &format!("store-without-its-first-segment {SIGNED} --since {}", crate::at(START + HOUR)),
        "tampered",
        &["vanished"],
    );
}

impl Store {
    fn open(path: &Path, signer: Signer) -> Self {
        let vault = store_root::Store::open(path, signer, Quotas::default()).unwrap();
        vault.introduce_signer().unwrap();
        Self { node: NodeFolder::connect(vault.clone(), "web-1", &[1; 32], "", "").unwrap(), vault }
    }

    fn send(&self, segment: &Path) {
        self.send_as(segment, &name_of(segment));
    }

    fn send_as(&self, segment: &Path, name: &str) {
        let (stored, _) = self.node.open(name).unwrap();
        self.node.append(&stored, &std::fs::read(segment).unwrap()).unwrap();
        self.node.sync([(&stored, true)].into_iter()).unwrap();
    }

    /// Of all that it has.
    fn prune(&self) {
        let policy = Policy { older_than: Some(i64::MAX), words: "older than 1h".to_owned(), ..Policy::default() };
        Plan::make(&self.vault.path, &policy).unwrap().carry_out(&self.vault, &policy).unwrap();
    }

    fn folder(&self) -> PathBuf {
        self.vault.path.join(&self.node.folder)
    }

    fn segment(&self, which: usize) -> PathBuf {
        files(&self.folder(), "wseg").remove(which)
    }
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().to_owned()
}

fn checkpoint_of(store: &Path, root: &Path) -> String {
    let identities = read_identities(&[root.join("auditor.key")]).unwrap();
    let server_keys = winseal::ssh::manifest_key::read_server_keys(root.join("server.pub").to_str()).unwrap();
    let request = Request { paths: vec![location_of(store)], identities, server_keys, ..Request::default() };
    Inquiry::from(request).verify(None).unwrap().checkpoint.to_string()
}
