//! How `winseal status` finds the agent of a folder. The socket is abstract, so it leaves no file
//! among the evidence, and anybody can reach it: each end checks who the other is.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// Gives an answer to root and the folder's owner.
pub fn answer(folder: &Path, status: impl Fn() -> Vec<u8> + Send + 'static) -> io::Result<()> {
    let (address, owner) = address_of(folder)?;
    let listener = UnixListener::bind_addr(&address)?;
    let serve = move || {
        for mut client in listener.incoming().map_while(Result::ok).filter(|client| is_trusted(client, owner)) {
            client.set_write_timeout(Some(PATIENCE)).and_then(|()| client.write_all(&status())).ok();
        }
    };
    std::thread::Builder::new().name("status".into()).spawn(serve).map(drop)
}

/// `None` if nobody answers for the folder.
pub fn ask(folder: &Path) -> io::Result<Option<Vec<u8>>> {
    let (address, owner) = address_of(folder)?;
    let agent = match UnixStream::connect_addr(&address) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return Ok(None),
        agent => agent?,
    };
    let mut answer = Vec::new();
    if is_trusted(&agent, owner) {
        agent.set_read_timeout(Some(PATIENCE))?;
        agent.take(MAX_ANSWER_BYTES).read_to_end(&mut answer)?;
    }
    Ok(Some(answer).filter(|answer| !answer.is_empty()))
}

fn address_of(folder: &Path) -> io::Result<(SocketAddr, u32)> {
    let folder = folder.metadata()?;
    Ok((SocketAddr::from_abstract_name(format!("winseal/{}/{}", folder.dev(), folder.ino()))?, folder.uid()))
}

fn is_trusted(peer: &UnixStream, owner: u32) -> bool {
    rustix::net::sockopt::socket_peercred(peer).is_ok_and(|peer| [0, owner].contains(&peer.uid.as_raw()))
}
