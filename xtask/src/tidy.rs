//! Rules of the layout that the compiler does not know. docs/architecture.md gives the reasons.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use regex::Regex;

use crate::shell::files_below;

const BINARY: &str = "winseal/src";
const WITHOUT_IO: [&str; 2] = ["winseal/format/src", "winseal/verify/src"];

/// A module may import only from lower layers.
const LAYERS: [&[&str]; 7] = [
    &["wire"],
    &["files", "http"],
    &["kernel", "monitor", "s3", "ssh"],
    &["places"],
    &["events"],
    &["agent", "export", "investigate", "server"],
    &["cli"],
];

/// Words that may appear only in the named module.
const CONFINED: [(&str, &str); 6] = [
    ("aya::", "kernel"),
    ("unsafe {", "kernel"),
    ("russh::", "ssh"),
    ("object_store::", "s3"),
    ("hyper::", "monitor"),
    ("extern crate std", "from_std"),
];

/// What `no_std` does not keep out of the crates that have no I/O, and what `wire` could use.
const OUTSIDE_WORLD: [&str; 6] = ["std::fs", "std::io::Write", "tokio::", "::now()", "Instant", "SystemRandom"];

/// The names that lead from a crate's root to a module.
type Module = Vec<String>;

pub fn check() -> Result<()> {
    let mut problems = Vec::new();
    for root in WITHOUT_IO.into_iter().chain([BINARY]) {
        let sources = sources_in(Path::new(root))?;
        let imports = imports_of(&sources)?;
        for (module, text) in sources.iter().filter(|(module, _)| !module.is_empty()) {
            let confined = CONFINED.iter().filter(|(_, home)| *home != module[0]).map(|(word, _)| word);
            let outside = OUTSIDE_WORLD.iter().filter(|_| root != BINARY || module[0] == "wire");
            let found = confined.chain(outside).filter(|word| text.contains(*word));
            problems.extend(found.map(|word| format!("{root}/{} must not use {word}", module.join("/"))));
        }
        let layer = |name: &String| LAYERS.iter().position(|layer| layer.contains(&name.as_str()));
        for (from, to) in imports.iter().filter(|_| root == BINARY) {
            if from.first().zip(to.first()).is_some_and(|(from, to)| from != to && layer(from) <= layer(to)) {
                problems.push(format!("{root}/{} must not import {}", from.join("/"), to.join("::")));
            }
        }
        problems.extend(circles(&imports).iter().map(|import| format!("{root} has a circle of imports: {import}")));
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}

fn sources_in(root: &Path) -> Result<BTreeMap<Module, String>> {
    let mut sources = BTreeMap::new();
    for path in files_below(root)?.iter().filter(|path| path.extension().is_some_and(|extension| extension == "rs")) {
        let relative = path.strip_prefix(root)?.with_extension("");
        let names = relative.iter().map(|name| name.to_string_lossy().into_owned());
        let module = names.filter(|name| !["mod", "lib"].contains(&name.as_str())).collect();
        sources.insert(module, std::fs::read_to_string(path)?);
    }
    Ok(sources)
}

/// Who names whom, by `crate::` or as a child.
fn imports_of(sources: &BTreeMap<Module, String>) -> Result<BTreeSet<(Module, Module)>> {
    let (path, mut imports) = (Regex::new(r"(crate|use \w+)((?:::\w+)*)(?:::\{([^}]*))?")?, BTreeSet::new());
    for (module, text) in sources {
        for found in path.captures_iter(text.split("#[cfg(test)]\nmod tests").next().unwrap_or_default()) {
            let start = match found[1].strip_prefix("use ") {
                None | Some("crate") => Vec::new(),
                Some(child) => [&module[..], &[child.to_owned()]].concat(),
            };
            for item in found.get(3).map_or("", |items| items.as_str()).split(',').filter(|item| *item != "\n") {
                let rest = found[2].split("::").chain([item.trim()]).filter(|name| !name.is_empty());
                let names: Module = start.iter().cloned().chain(rest.map(str::to_owned)).collect();
                let target =
                    (1..=names.len()).rev().map(|len| &names[..len]).find(|names| sources.contains_key(*names));
                imports
                    .extend(target.filter(|target| target != module).map(|target| (module.clone(), target.to_vec())));
            }
        }
    }
    Ok(imports)
}

/// The imports that are part of a circle among the files and folders of one folder.
fn circles(imports: &BTreeSet<(Module, Module)>) -> Vec<String> {
    let among_siblings = |(from, to): &(Module, Module)| {
        let depth = from.iter().zip(to).take_while(|(one, other)| one == other).count() + 1;
        [from, to].map(|module| module[..depth.min(module.len())].join("::"))
    };
    let mut edges: BTreeSet<[String; 2]> = imports.iter().map(among_siblings).collect();
    loop {
        let before = edges.clone();
        edges.retain(|[from, to]| {
            before.iter().any(|[next, _]| next == to) && before.iter().any(|[_, last]| last == from)
        });
        if edges == before {
            return edges.iter().map(|edge| edge.join(" imports ")).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_circle_is_found_between_folders_whose_files_have_none() {
        let found = |last: &str| {
            let files = [("a/one", "use crate::b::{two, x};"), ("b/two", last), ("a/three", ""), ("a", ""), ("b", "")];
            let module = |path: &str| path.split('/').map(str::to_owned).collect();
            circles(&imports_of(&files.map(|(path, text)| (module(path), text.to_owned())).into()).unwrap())
        };
        assert_eq!(found("use crate::a::three::Item;"), ["a imports b", "b imports a"]);
        assert_eq!(found("use std::fmt;"), [""; 0]);
    }
}
