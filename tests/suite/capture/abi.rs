//! 32-bit and x32 calls, which have other numbers, registers and structures.

use std::net::UdpSocket;
use std::os::fd::AsRawFd;

use serde_json::json;
use winseal_tests::workload::{Word, in_low_memory, int_0x80, syscall};
use winseal_tests::{Agent, Scratch};

fn words(values: &[u32]) -> u32 {
    in_low_memory(bytemuck::cast_slice(values))
}

#[test]
fn i386_and_x32_calls_are_decoded_by_their_own_tables() {
    let scratch = Scratch::default();
    std::fs::create_dir(scratch.path("below")).unwrap();
    let agent = Agent::start(&scratch, &[]);
    agent.run(|| {
        assert_eq!(int_0x80(12, [in_low_memory(b"below\0"), 0, 0, 0, 0]), 0);
        let name = in_low_memory(b"file\0");
        let file = int_0x80(5, [name, (libc::O_CREAT | libc::O_RDWR) as u32, 0o600, 0, 0]) as u32;
        assert_eq!(int_0x80(4, [file, name, 4, 0, 0]), 4);
        assert_eq!(int_0x80(180, [file, name, 1, 2, 1]), 0);
        assert_eq!(int_0x80(182, [name, 0x1_0007, 0xffff, 0, 0]), 0);
        assert_eq!(int_0x80(212, [name, 0x1_0007, 0xffff, 0, 0]), 0);
        assert_eq!(int_0x80(10, [in_low_memory(b"absent\0"), 0, 0, 0, 0]), -2);
        int_0x80(90, [words(&[0, 4096, 1, libc::MAP_PRIVATE as u32, file, 8192]), 0, 0, 0, 0]);

        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let (fd, own) = (socket.as_raw_fd() as u32, socket.local_addr().unwrap());
        let address = in_low_memory(&[&[2, 0][..], &own.port().to_be_bytes(), &[127, 0, 0, 1]].concat());
        assert_eq!(int_0x80(102, [11, words(&[fd, name, 1, 0, address, 16]), 0, 0, 0]), 1);
        assert_eq!(int_0x80(370, [fd, words(&[address, 16, words(&[name, 2]), 1, 0, 0, 0]), 0, 0, 0]), 2);
        std::fs::write("own", own.to_string()).unwrap();

        syscall(0x4000_0000 | libc::SYS_openat, &[libc::AT_FDCWD.word(), u64::from(in_low_memory(b"x32\0")), 0]);
    });
    let events = agent.finish();

    let (file, own) = (scratch.text("below/file"), scratch.read("below/own"));
    for mut pattern in [
        json!({"event": "chdir", "path": scratch.text("below"), "ret": 0}),
        json!({"event": "open", "path": file, "mode": 0o600}),
        json!({"event": "write", "path": file, "ret": 4}),
        json!({"event": "pread64", "path": file, "offset": (1u64 << 32) + 2}),
        json!({"event": "chown", "path": file, "owner": 7, "group": -1}),
        json!({"event": "chown", "path": file, "owner": 0x1_0007, "group": 0xffff}),
        json!({"event": "unlink", "path": scratch.text("below/absent"), "ret": -2}),
        json!({"event": "mmap", "path": file, "length": 4096, "offset": 8192}),
        json!({"event": "sendto", "local": own, "remote": own, "ret": 1}),
        json!({"event": "sendmsg", "local": own, "remote": own, "ret": 2}),
    ] {
        pattern["abi"] = "i386".into();
        events.one(&pattern);
    }
    events.one(&json!({"event": "openat", "abi": "x32", "path": scratch.text("below/x32")}));
}
