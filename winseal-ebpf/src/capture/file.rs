//! The file behind a descriptor: its identity always, its name when the log may not know it.

use winseal_common::fields::{Field, marks};
use winseal_common::offsets::Member as M;

use crate::atomic::{Word, word};
use crate::capture::socket::put_socket;
use crate::event::{Event, event_function, scratch};
use crate::kernel::{Structure, Typed, Untyped};
use crate::maps::{NAMED, NAMED_SLOTS, control, setting};

const TYPE_MASK: u16 = 0o170_000;
const TYPE_SOCKET: u16 = 0o140_000;

/// What says which file this is, and whether its name or its endpoints have changed.
#[derive(Clone, Copy)]
pub struct Identity {
    pub device: u32,
    pub inode: u64,
    fingerprint: u64,
}

impl Identity {
    #[inline(always)]
    fn of(event: Event, file: impl Structure, generation: u64) -> Self {
        let inode = file.follow(M::FileInode);
        let number: u64 = inode.get(M::InodeNumber);
        let mut fingerprint = setting!(fingerprint_salt) ^ generation;
        let mut absorb = |value: u64| fingerprint = mix(fingerprint ^ value);
        absorb(number ^ u64::from(inode.get::<u32>(M::InodeGeneration)) << 32);
        if inode.get::<u16>(M::InodeMode) & TYPE_MASK == TYPE_SOCKET {
            let sock = event.untyped(file.get(M::FilePrivate)).follow(M::SocketSock);
            absorb(sock.get::<u32>(M::SockPorts).into());
            absorb(sock.get(M::SockAddresses4));
        } else {
            let dentry = file.follow(M::FileDentry);
            absorb(
                event.untyped(file.get(M::FileMount)).0 ^ event.untyped(dentry.get(M::DentryParent)).0.rotate_left(32),
            );
            absorb(dentry.get(M::DentryNameHash));
        }
        let device = inode.follow(M::InodeSuper).get(M::SuperDevice);
        Self { device, inode: number, fingerprint: fingerprint | 1 }
    }

    #[inline(always)]
    fn slot(self) -> u32 {
        (mix(self.inode ^ u64::from(self.device) << 32) % NAMED_SLOTS as u64) as u32
    }

    #[inline(always)]
    fn is_named(self) -> bool {
        // SAFETY: a map value.
        NAMED.get_ptr_mut(self.slot()).is_some_and(|named| unsafe { Word::new(named) }.get() == self.fingerprint)
    }
}

#[inline(always)]
fn mix(value: u64) -> u64 {
    let product = value.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

impl Event {
    /// The hot path: records the descriptor of a read or write by the current task.
    #[inline(always)]
    pub fn put_transfer_file(self, task: Typed, fd: i32, generation: u64) {
        self.set_fd(fd);
        let table = task.follow(M::TaskFiles).follow(M::FilesTable);
        if fd as u32 >= table.get(M::TableSize) {
            return;
        }
        let entry = Untyped(self.untyped(table.get(M::TableFiles)).0 + 8 * u64::from(fd as u32));
        let file_type = setting!(file_type_id);
        // A typed pointer saves a helper call for each member read.
        let file = if file_type != 0 {
            // Any structure that starts with a pointer will do to read the table's entry.
            self.untyped(Typed::cast(entry.0, setting!(list_head_type_id)).get(M::ListNext))
        } else {
            Untyped(entry.read())
        };
        if file.is_null() {
            return;
        }
        let identity = if file_type != 0 {
            Identity::of(self, Typed::cast(file.0, file_type), generation)
        } else {
            Identity::of(self, file, generation)
        };
        if identity.is_named() {
            self.set_file(identity.device, identity.inode);
        } else {
            self.put_file(file);
        }
    }

    /// Records a descriptor of the current task with its name or endpoints.
    #[inline(always)]
    pub fn put_descriptor(self, fd: i32) {
        self.set_fd(fd);
        self.put_file(file_behind(fd));
    }

    /// Records a `struct file` with its name or endpoints.
    #[inline(always)]
    pub fn put_file(self, file: Untyped) {
        put_file(self.index(), file.0);
    }
}

/// The `struct file` behind a descriptor of the current task, or null.
#[inline(always)]
pub fn file_behind(fd: i32) -> Untyped {
    let table = Untyped::current_task().follow(M::TaskFiles).follow(M::FilesTable);
    if fd as u32 >= table.get(M::TableSize) {
        return Untyped(0);
    }
    Untyped(Untyped(table.get::<u64>(M::TableFiles) + 8 * u64::from(fd as u32)).read())
}

event_function! {
    fn put_file(event, file: u64) -> u32 {
        let (file, Some(control)) = (Untyped(file), control()) else {
            return 0;
        };
        if file.is_null() {
            return 0;
        }
        let identity = Identity::of(event, file, word!(control, generation).get());
        event.set_file(identity.device, identity.inode);
        scratch!(event, named_slot).set(identity.slot().into());
        scratch!(event, named_fingerprint).set(identity.fingerprint);

        let inode = file.follow(M::FileInode);
        let mode: u16 = inode.get(M::InodeMode);
        if mode & TYPE_MASK == TYPE_SOCKET {
            put_socket(event.index(), file.follow(M::FilePrivate).get(M::SocketSock));
        }
        // A socket's file has a path too when it was opened with `O_PATH`.
        if event.put_path(Field::Path, file.at(M::FilePath)) & marks::DETACHED != 0 {
            event.put_number(Field::FsMagic, inode.follow(M::InodeSuper).get(M::SuperMagic));
        }
        event.put_number(Field::FileMode, mode.into());
        1
    }
}
