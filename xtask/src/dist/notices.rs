//! The licences of what is linked into the binary, which must travel with it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{CommandExt, command};

const INTRODUCTION: &str = "\
winseal is under the MIT or the Apache-2.0 licence, at your option, and its eBPF probes under MIT or GPL-2.0.

The binary holds the GNU C Library, under LGPL-2.1-or-later. To link it with another build of that library, run
`cargo xtask dist` in winseal's source. It also holds Rust's standard library, under MIT or Apache-2.0, and these:
";

pub fn collect() -> Result<String> {
    let linked = command("cargo tree --locked --package winseal --edges normal,no-proc-macro --prefix none").text()?;
    let metadata = command("cargo metadata --locked --format-version 1 --filter-platform host-tuple").text()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let (mut list, mut users) = (String::new(), BTreeMap::<String, Vec<String>>::new());
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        let text = |member: &str| package[member].as_str().unwrap_or_default();
        let name = format!("{} v{}", text("name"), text("version"));
        if package["source"].is_null() || !linked.lines().any(|line| line.trim_end_matches(" (*)") == name) {
            continue;
        }
        list += &format!("  {name}: {}\n", text("license"));
        for file in Path::new(text("manifest_path")).with_file_name("").read_dir()? {
            let path = file?.path();
            let file_name = path.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
            if ["LICEN", "COPY", "NOTICE"].iter().any(|start| file_name.starts_with(start)) && path.is_file() {
                users.entry(String::from_utf8_lossy(&fs::read(path)?).into_owned()).or_default().push(name.clone());
            }
        }
    }
    users.insert(fs::read_to_string("/usr/share/common-licenses/LGPL-2.1")?, vec!["the GNU C Library".to_owned()]);
    let texts = users.iter().map(|(text, names)| format!("\n==== {} ====\n\n{text}", names.join(", ")));
    Ok(format!("{INTRODUCTION}\n{list}{}", texts.collect::<String>()))
}
