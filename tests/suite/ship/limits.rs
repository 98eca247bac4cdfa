//! A server that is asked for more than it has, and one that shares its files with a group.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use winseal::wire::message::{ToAgent, ToServer};
use winseal_tests::{Proxy, RawAgent, Scratch, Server, Service, binary, free_port, run, words};

use super::{SIGNED, history, openssh::ssh, ship_a_long_run};

/// With OpenSSH's client. `Err` has the server's reason.
fn join(scratch: &Scratch, port: u16, key: &str, host: &str) -> Result<RawAgent, String> {
    let mut client = Command::new("sh");
    // With this cipher, it leaves the renewal of the keys to the server.
    client.args([
        "-c",
        &format!("exec {} -c aes256-gcm@openssh.com 127.0.0.1 winseal receive", ssh(port).replace("agent.key", key)),
    ]);
    let mut agent = RawAgent::over(client.current_dir(scratch.root()))?;
    agent.prove(host, [1; 32]);
    agent.hear_until(|answer| *answer == ToAgent::Welcome);
    Ok(agent)
}

fn add_key(scratch: &Scratch, name: &str) {
    let key = scratch.run(&["keygen", "--ssh", "--out", name]).success();
    scratch.write("authorized_keys", format!("{}\n{key}\n", scratch.read("authorized_keys")));
}

#[test]
fn openssh_ships_more_than_a_gibibyte_in_one_connection() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    // With a whole window on its way when the server asks for new keys.
    let proxy = Proxy::start(server.port, Duration::from_millis(10));
    let (mut agent, segment) = (join(&scratch, proxy.port, "agent.key", "web-1").unwrap(), vec![7; 48 << 20]);
    for index in 0..23 {
        agent.store(&format!("{index}.wseg"), &segment);
        scratch.shell("rm -f store/*/*.wseg").success();
    }
    assert_eq!(history(&scratch).matches("connected").count(), 1);
}

#[test]
fn one_key_has_a_limit_at_both_fronts_and_others_still_get_in() {
    let scratch = Scratch::default();
    let server = Server::start_with(&scratch, &["--max-connections-per-key", "2"]);
    add_key(&scratch, "other.key");
    let mut agents = Vec::from(["a", "b"].map(|host| join(&scratch, server.port, "agent.key", host).unwrap()));
    let refusal = join(&scratch, server.port, "agent.key", "c").err().unwrap();
    assert!(refusal.contains("has the 2 connections that it may; raise --max-connections-per-key"), "{refusal}");
    join(&scratch, server.port, "other.key", "d").unwrap().store("0.wseg", b"bytes");
    agents.pop();
    winseal_tests::wait_until("its place is free", || join(&scratch, server.port, "agent.key", "c").is_ok());

    let forced = |key: &str| {
        scratch.write("auth", format!("publickey {}\n", scratch.shell(&format!("ssh-keygen -y -f {key}")).success()));
        let mut receive = scratch.winseal(&["receive", "--dir", "forced", "--max-connections-per-key", "1"]);
        RawAgent::over(receive.env("SSH_USER_AUTH", "auth"))
    };
    let first = forced("agent.key").unwrap();
    assert!(forced("agent.key").err().unwrap().contains("has the 1 connections") && forced("other.key").is_ok());
    drop(first);
    assert!(forced("agent.key").is_ok());
}

#[test]
fn a_server_that_is_short_of_descriptors_refuses_clearly_and_serves_those_that_it_has() {
    let (scratch, port) = (Scratch::default(), free_port());
    scratch.write("authorized_keys", scratch.make_ssh_keys());
    add_key(&scratch, "other.key");
    let serve = |limits: &str| {
        let mut command = Command::new("taskset");
        command.args(["--cpu-list", "0", "prlimit", &format!("--nofile={limits}")]);
        command.args(["setpriv", "--bounding-set=-sys_resource"]).arg(binary()).current_dir(scratch.root());
        command.args("serve --dir store --host-key host.key --authorized-keys authorized_keys --listen".split(' '));
        command.arg(format!("127.0.0.1:{port}"));
        command
    };
    run(&mut serve("30:30")).refusal(&["may open only 30 files"]);
    let mut server = Service::spawn(&mut serve("20:68"), scratch.path("server.err"));
    server.wait_for_message("listening on");
    assert!(server.messages().contains("may open only 68 files, so it takes 8 connections"), "{}", server.messages());

    let mut agents: Vec<RawAgent> =
        (0..7).map(|number| join(&scratch, port, "agent.key", &format!("a{number}")).unwrap()).collect();
    assert!(join(&scratch, port, "agent.key", "b").err().unwrap().contains("its share of the 8"));
    agents.push(join(&scratch, port, "other.key", "c").unwrap());
    let refusal = join(&scratch, port, "other.key", "d").err().unwrap();
    assert!(refusal.contains("limit of 68 open files allows; raise that limit"), "{refusal}");
    for agent in &mut agents {
        agent.send(&ToServer::Open { stream: 1, name: "live.wseg" });
        agent.send(&ToServer::Append { stream: 1, offset: 0, bytes: b"live" });
    }
    // One that opens all that it may loses its own connection, and costs no other anything.
    let mut greedy = agents.pop().unwrap();
    (2..=16).for_each(|stream| greedy.send(&ToServer::Open { stream, name: &format!("{stream}.wseg") }));
    greedy.is_refused("no file descriptor left");
    agents.iter_mut().for_each(|agent| agent.store("backlog.wseg", b"bytes"));
    assert_eq!(scratch.log("store").segments().len(), 15);
}

#[test]
fn the_group_reads_old_and_new_logs_and_never_the_key() {
    let scratch = Scratch::default();
    let server = Server::start(&scratch);
    ship_a_long_run(&scratch, &server);
    drop(server);
    let script = "cp -p host.key store/server.key; chmod 755 .; chmod 644 auditor.key; cp $WINSEAL winseal";
    scratch.shell(script).success();
    let as_member = |program: &str, arguments: &[&str]| {
        run(Command::new(program).args(arguments).current_dir(scratch.root()).uid(65534).gid(0))
    };
    let verify =
        || as_member(&scratch.text("winseal"), &[&["verify", "store", "--key", "auditor.key"], &SIGNED[..]].concat());
    verify().refusal(&["Permission denied"]);

    let server = Server::with_keys(&scratch, &["--group-readable"]);
    verify().success();
    scratch.run(&["prune", "--dir", "store", "--max-size", "1"]).success();
    ship_a_long_run(&scratch, &server);
    let mut other = scratch.winseal(&["run", "--dir", "other", "--name", "db-1", "--auditor", &scratch.auditor]);
    run(other.args(words(&server.agent_options(), &["--", "true"]))).success();
    assert!(verify().success().contains("db-1: intact"));
    assert!(as_member("cat", &["store/server.key"]).stderr.contains("Permission denied"));
    assert_eq!(
        scratch.shell("find store -perm /027").success(),
        "",
        "the group cannot write, and others can do nothing"
    );

    RawAgent::join(&scratch, &["--group-readable", "--host-key", "host.key"], "mail", 1).store("0.wseg", b"bytes");
    let stored = scratch.shell("ls store/mail-*/0.wseg").success();
    assert_eq!(scratch.path(&stored).metadata().unwrap().permissions().mode() & 0o777, 0o440);
}
