//! A timestamping authority on loopback, whose every answer comes from `openssl ts`.

use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use crate::{HttpServer, Scratch, run};

pub const RSA: &str = "rsa:2048";
pub const ELLIPTIC: &str = "ec -pkeyopt ec_paramgen_curve:P-384";

/// In the folder `name`, it makes `root.pem`, the certificate of the issuer, and `tsa.pem`, its own. `kind` is that
/// of the keys, and `settings` go into OpenSSL's section for it.
pub fn start(scratch: &Scratch, name: &str, kind: &str, settings: &str) -> HttpServer {
    let new = format!("openssl req -config config -x509 -days 2 -nodes -newkey {kind}");
    let config = format!(
        "[req]\ndistinguished_name = name\n[name]\n\
         [root]\nbasicConstraints = critical, CA:true\n\
         [stamping]\nextendedKeyUsage = critical, timeStamping\n\
         [tsa]\ndefault_tsa = ours\n\
         [ours]\nserial = serial\nsigner_cert = tsa.pem\nsigner_key = tsa.key\nsigner_digest = sha256\n\
         default_policy = 1.2.3.4\ndigests = sha256\naccuracy = secs:1, millisecs:500\ntsa_name = yes\n{settings}\n"
    );
    std::fs::create_dir(scratch.path(name)).unwrap();
    scratch.write(&format!("{name}/config"), config);
    let script = format!(
        "cd {name}; {new} -keyout root.key -out root.pem -subj '/CN=Root of {name}' -extensions root
        {new} -keyout tsa.key -out tsa.pem -subj /CN={name} -extensions stamping -CA root.pem -CAkey root.key"
    );
    scratch.shell(&script).success();
    let folder = Mutex::new(scratch.path(name));
    HttpServer::start(move |head, query| match head.contains("application/timestamp-query") {
        true => (200, reply(&folder.lock().unwrap(), query)),
        false => (415, Vec::new()),
    })
}

fn reply(folder: &Path, query: &[u8]) -> Vec<u8> {
    std::fs::write(folder.join("query"), query).unwrap();
    let arguments = "ts -reply -config config -queryfile query -out reply".split(' ');
    run(Command::new("openssl").args(arguments).current_dir(folder)).success();
    std::fs::read(folder.join("reply")).unwrap()
}
