//! Jump hosts, HTTP proxies and SSH certificates.

use winseal_tests::{Agent, HttpServer, Scratch, Server, Sshd, words};

use super::{SIGNED, assert_the_server_has_the_same_bytes};

#[test]
fn agents_and_readers_reach_the_server_through_a_proxy_and_a_jump_host() {
    let scratch = Scratch::default();
    scratch.write("reading_keys", scratch.run(&["keygen", "--ssh", "--out", "reading.key"]).success());
    let server = Server::start_with(&scratch, &["--reading-keys", "reading_keys"]);
    let sshd = Sshd::with_keys(&scratch, &format!("AuthorizedKeysFile {}", scratch.text("jumpers")));
    let only_there = format!(r#"restrict,command="false",port-forwarding,permitopen="127.0.0.1:{}""#, server.port);
    let lines = ["authorized_keys", "reading_keys"].map(|keys| format!("{only_there} {}\n", scratch.read(keys)));
    scratch.write("jumpers", lines.concat());
    // The password is `p@ss`.
    let proxy = HttpServer::proxy("Proxy-Authorization: Basic bG9nczpwQHNz");
    let (through, jump) =
        (format!("http://logs:p%40ss@127.0.0.1:{}", proxy.port), format!("ssh://root@127.0.0.1:{}", sshd.port));
    let (remote, both) = (server.agent_options(), ["--proxy", &through, "--jump", &jump]);
    for route in [&both[..2], &both[2..], &both] {
        scratch.record(&words(&remote, route), "dd if=/dev/zero of=/dev/null bs=1 count=20000").success();
        assert_the_server_has_the_same_bytes(&scratch);
    }
    let targets: Vec<String> = proxy.heads().iter().map(|head| head.split(' ').nth(1).unwrap().to_owned()).collect();
    assert_eq!(targets, [server.port, sshd.port].map(|port| format!("127.0.0.1:{port}")));
    assert_eq!(sshd.service.messages().matches("Accepted publickey").count(), 2);
    let login = ["--ssh-key", "reading.key", "--known-hosts", "known_hosts"];
    let read =
        scratch.log(&remote[1]).run("show", &[&login[..], &both, &SIGNED, &["--all", "--event", "note"]].concat());
    assert!(!read.success().contains("p%40ss"));

    scratch.record(&words(&remote, &["--proxy", &proxy.url()]), "true").refusal(&["proxy wants a user and a password"]);
    let mistyped = scratch.record(&words(&remote, &["--proxy", "socks5://logs:secret@127.0.0.1"]), "true");
    mistyped.refusal(&["write --proxy as"]);
    assert!(!mistyped.stderr.contains("secret"));
    scratch.write("jumpers", "");
    scratch.record(&words(&remote, &both[2..]), "true").refusal(&["at the jump host", "does not accept this SSH key"]);
}

#[test]
fn a_certificate_gets_from_the_built_in_server_what_it_gets_from_openssh() {
    let scratch = Scratch::default();
    let (server, root) = (Server::start(&scratch), scratch.root().display());
    let sshd = Sshd::with_keys(&scratch, "");
    scratch.shell("for name in ca other; do ssh-keygen -q -t ed25519 -N '' -f $name; done; ssh-keygen -q -t rsa -N '' -f rsa; ssh-keygen -y -f agent.key > agent.pub").success();
    let forced = format!("{} receive --dir {root}/forced", winseal_tests::binary().display());
    let line =
        |file| format!(r#"restrict,command="{forced}",cert-authority,principals="a,nodes" {}"#, scratch.read(file));
    scratch.write("authorized_keys", line("ca.pub") + &line("rsa.pub"));
    for (signing, is_accepted) in [
        ("-s ca -n nodes", true),
        ("-s ca -n a,other -V -5m:+5m", true),
        ("-s ca -n root", false),
        ("-s ca", false),
        ("-s other -n nodes", false),
        ("-s rsa -n nodes", true),
        ("-s rsa -t ssh-rsa -n nodes", false),
        ("-s ca -n nodes -V -10m:-5m", false),
        ("-s ca -n nodes -V +5m:+10m", false),
        ("-s ca -n nodes -h", false),
        ("-s ca -n nodes -O source-address=192.0.2.1", false),
        ("-s ca -n nodes -O force-command=backup", false),
    ] {
        scratch.shell(&format!("ssh-keygen -q {signing} -I node agent.pub")).success();
        for remote in [server.agent_options(), sshd.agent_options()] {
            let ran = scratch.record(&words(&remote, &["--ssh-cert", "agent-cert.pub"]), "true");
            match is_accepted {
                true => assert!(ran.status == Some(0) && !ran.stderr.contains("cannot ship"), "{signing}: {ran:?}"),
                false => ran.refusal(&["nor its certificate"]),
            }
        }
    }
    scratch
        .record(&words(&server.agent_options(), &["--ssh-cert", "ca.pub"]), "true")
        .refusal(&["not an SSH certificate"]);
}

#[test]
fn a_renewed_certificate_needs_no_restart_and_a_revoked_key_is_cut_off() {
    let scratch = Scratch::default();
    scratch.write("authorized_keys", scratch.make_ssh_keys());
    let script = "ssh-keygen -q -t ed25519 -N '' -f ca; mv authorized_keys agent.pub
        echo cert-authority,principals=root $(cat ca.pub) > authorized_keys; echo \"@cert-authority * $(cat ca.pub)\" > known_hosts
        ssh-keygen -q -s ca -I logs -h -n 127.0.0.1 host.pub; ssh-keygen -q -s ca -I node -n root -V -10m:-5m agent.pub";
    scratch.shell(script).success();
    let server = Server::with_keys(&scratch, &["--host-cert", "host-cert.pub"]);
    let mut agent = Agent::start(&scratch, &words(&server.agent_options(), &["--ssh-cert", "agent-cert.pub"]));
    agent.wait_for_message("nor its certificate");
    scratch.shell("ssh-keygen -q -s ca -I node -n root agent.pub").success();
    agent.wait_for_message("shipping to");
    scratch.shell("echo @revoked $(cat agent.pub) >> authorized_keys").success();
    agent.wait_for_message("has expired or was revoked");
}
