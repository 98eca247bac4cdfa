//! `reexec N` runs itself again N times, each time from a second thread.

use std::os::unix::process::CommandExt;
use std::process::Command;

fn main() {
    let left: u32 = std::env::args().nth(1).and_then(|count| count.parse().ok()).expect("a count");
    if left > 0 {
        let again = move || Command::new(std::env::current_exe().unwrap()).arg((left - 1).to_string()).exec();
        panic!("{}", std::thread::spawn(again).join().unwrap());
    }
}
