//! Rules of the layout that the compiler does not know. docs/architecture.md gives the reasons.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::shell::files_below;

/// A module may import only from lower layers.
const LAYERS: [&[&str]; 5] =
    [&["proto"], &["store"], &["kernel", "monitor", "s3", "ssh"], &["agent", "server", "inspect"], &["cli"]];

/// Words that may appear only in the named module.
const CONFINED: [(&str, &str); 5] =
    [("aya::", "kernel"), ("unsafe {", "kernel"), ("russh::", "ssh"), ("object_store::", "s3"), ("hyper::", "monitor")];

const NOT_IN_PROTO: [&str; 6] = ["std::fs", "std::io", "tokio::", "SystemTime", "Instant", "SystemRandom"];

pub fn check() -> Result<()> {
    let mut problems = Vec::new();
    for (height, modules) in LAYERS.iter().enumerate() {
        for module in *modules {
            let mut forbidden: Vec<String> = LAYERS[height..]
                .concat()
                .iter()
                .filter(|other| *other != module)
                .map(|other| format!("crate::{other}"))
                .collect();
            forbidden.extend(CONFINED.iter().filter(|(_, home)| home != module).map(|(word, _)| word.to_string()));
            forbidden.extend(NOT_IN_PROTO.iter().filter(|_| *module == "proto").map(ToString::to_string));
            for path in files_below(&Path::new("winseal/src").join(module))? {
                if path.extension().is_some_and(|extension| extension == "rs") {
                    let text = std::fs::read_to_string(&path)?;
                    let found = forbidden.iter().filter(|word| text.contains(*word));
                    problems.extend(found.map(|word| format!("{} must not use {word}", path.display())));
                }
            }
        }
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    Ok(())
}
