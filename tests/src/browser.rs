//! Headless Chromium, driven through ChromeDriver on loopback.

use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::{Scratch, Service, free_port, run, wait_until};

const QUIET: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --window-size=1280,900";

pub struct Browser {
    session: String,
    _driver: Service,
}

impl Browser {
    /// Opens a file of the scratch folder.
    pub fn open(scratch: &Scratch, name: &str) -> Self {
        let port = free_port();
        let mut command = Command::new("chromedriver");
        let driver =
            Service::spawn(command.arg(format!("--port={port}")).stdout(Stdio::null()), scratch.path("driver.err"));
        wait_until("the driver listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
        let mut arguments: Vec<String> = QUIET.split(' ').map(str::to_owned).collect();
        arguments.push(format!("--user-data-dir={}", scratch.text("browser")));
        arguments.extend(rustix::process::geteuid().is_root().then(|| "--no-sandbox".to_owned()));
        let wanted = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "ALL"}});

        let mut browser = Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.post("/url", json!({"url": format!("file://{}", scratch.text(name))}));
        browser
    }

    /// The text of each visible element that the selector finds.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility()).map(e => e.innerText ?? e.textContent)";
        serde_json::from_value(self.post("/execute/sync", json!({"script": script, "args": [selector]}))).unwrap()
    }

    pub fn type_into(&self, selector: &str, text: &str) {
        let element = self.post("/element", json!({"using": "css selector", "value": selector}));
        let id = element.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{id}/value"), json!({"text": text}));
    }

    /// Script errors, and whatever the page's policy blocked.
    pub fn complaints(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"}))
    }

    fn post(&self, path: &str, body: Value) -> Value {
        let answer = run(curl().args(["--json", &body.to_string()]).arg(format!("{}{path}", self.session))).success();
        serde_json::from_str::<Value>(&answer).unwrap()["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        run(curl().args(["--request", "DELETE", &self.session]));
    }
}

fn curl() -> Command {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--show-error", "--fail-with-body", "--noproxy", "*", "--max-time", "170"]);
    curl
}
