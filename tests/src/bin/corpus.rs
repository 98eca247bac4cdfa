//! Writes sound inputs for each fuzz target into a folder of that name, below the one given.

use winseal_tests::{parsers, vectors};

fn main() -> std::io::Result<()> {
    let root = std::path::PathBuf::from(std::env::args_os().nth(1).expect("give the folder"));
    for (number, (target, bytes)) in parsers::samples(&vectors()).into_iter().enumerate() {
        std::fs::create_dir_all(root.join(target))?;
        std::fs::write(root.join(target).join(format!("sample-{number}")), bytes)?;
    }
    Ok(())
}
