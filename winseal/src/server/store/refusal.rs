//! Why the store does not take something from an agent.

use winseal_format::text::human_size;

use crate::files::Error;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("that is not a valid name")]
    BadName,
    #[error("another connection has changed that segment")]
    OutOfStep,
    #[error("a newer connection of this node has taken over")]
    TakenOver,
    #[error("this host has used its quota of {}; prune its log on the server, or raise --quota", human_size(*.0))]
    OverQuota(u64),
    #[error("this SSH key has made the {0} hosts that it may; raise --max-hosts on the server")]
    TooManyHosts(usize),
    #[error("this SSH key has the {0} connections that it may; raise --max-connections-per-key on the server")]
    TooManyConnections(usize),
    #[error("the server has no file descriptor left; raise its limit on open files")]
    NoDescriptors,
    #[error("the server's disk is full")]
    DiskFull,
    #[error(transparent)]
    Store(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match &error {
            _ if error.is_disk_full() => Self::DiskFull,
            Error::Io { cause, .. } if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                Self::NoDescriptors
            }
            _ => Self::Store(error),
        }
    }
}
