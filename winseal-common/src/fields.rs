//! The optional fields that follow an event's [`Outcome`](crate::record::Outcome).
//!
//! A field is its id (1 byte), its [`marks`] (1 byte), its length (2 bytes) and its value.

pub const FIELD_HEADER_BYTES: usize = 4;

/// The longest path or string that is recorded whole: the kernel's `PATH_MAX`.
pub const MAX_TEXT_BYTES: usize = 4096;

/// Arguments are recorded in pieces of this size.
pub const ARGV_PIECE_BYTES: usize = 32 * 1024;
pub const MAX_ARGV_PIECES: usize = 8;

/// What is to be said about a field's value.
pub mod marks {
    /// Only part of the value is here.
    pub const CUT: u8 = 0x01;
    /// The caller's memory could not be read.
    pub const UNREADABLE: u8 = 0x02;
    /// The file no longer has this name.
    pub const DELETED: u8 = 0x04;
    /// The file is in no folder: a pipe, a memfd or the like.
    pub const DETACHED: u8 = 0x08;
}

/// How a field's value is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// 8 bytes, little-endian.
    Signed,
    /// 8 bytes, little-endian.
    Unsigned,
    /// 8 bytes, zero or one.
    Boolean,
    /// Bytes from the kernel.
    Text,
    /// Bytes from the caller's memory, which another thread can change during the call.
    CallerText,
    /// Names from the file up to the root, each ending in NUL.
    Path,
    /// A Linux `sockaddr`.
    Address,
    /// Defined by the field.
    Other,
}

macro_rules! fields {
    ($($id:literal $variant:ident $name:literal $encoding:ident;)*) => {
        /// A field's id. Ids are part of the stored format and are never reused.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum Field { $($variant = $id,)* }

        impl Field {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub const fn from_id(id: u8) -> Option<Self> {
                match id { $($id => Some(Self::$variant),)* _ => None }
            }

            /// The field's name in `winseal show` and the docs.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub const fn encoding(self) -> Encoding {
                match self { $(Self::$variant => Encoding::$encoding,)* }
            }
        }
    };
}

impl Field {
    pub const fn is_argument(self) -> bool {
        self as u8 >= Self::Filename as u8
    }
}

fields! {
    // The file that the call acted on.
    1 Path "path" Path;
    2 Base "base" Path;
    3 Name "name" CallerText;
    4 FileMode "file_mode" Unsigned;
    5 FsMagic "fs_magic" Unsigned;
    6 Local "local" Address;
    7 Remote "remote" Address;
    8 SocketType "socket_type" Unsigned;
    9 Address "address" Address;
    // The fields after this one describe the call's second file; its value is an `Outcome`.
    10 SecondFile "second_file" Other;

    // A thread's context.
    32 Start "start" Unsigned;
    33 Ppid "ppid" Unsigned;
    34 ParentStart "parent_start" Unsigned;
    35 Uid "uid" Unsigned;
    36 Euid "euid" Unsigned;
    37 Suid "suid" Unsigned;
    38 Fsuid "fsuid" Unsigned;
    39 Gid "gid" Unsigned;
    40 Egid "egid" Unsigned;
    41 Sgid "sgid" Unsigned;
    42 Fsgid "fsgid" Unsigned;
    43 Capabilities "capabilities" Unsigned;
    44 Auid "auid" Unsigned;
    45 Session "session" Unsigned;
    46 Comm "comm" Text;
    47 Exe "exe" Path;
    48 Tty "tty" Text;
    49 Cgroup "cgroup" Path;
    50 MountNs "mnt" Unsigned;
    51 PidNs "pid" Unsigned;
    52 NetNs "net" Unsigned;
    53 UserNs "user" Unsigned;
    54 UtsNs "uts" Unsigned;
    55 IpcNs "ipc" Unsigned;
    56 CgroupNs "cgroup" Unsigned;

    // The life of a process.
    64 Argv "argv" Other;
    65 ArgvBytes "argv_bytes" Unsigned;
    66 ArgvOffset "argv_offset" Unsigned;
    67 Cwd "cwd" Path;
    68 Child "child" Unsigned;
    69 ChildStart "child_start" Unsigned;
    70 Call "call" Other;
    71 WaitStatus "wait_status" Unsigned;

    // Arguments of calls, shown under their names as they are.
    94 Filename "filename" CallerText;
    95 Thread "thread" Boolean;
    96 Flags "flags" Unsigned;
    97 Mode "mode" Unsigned;
    98 Offset "offset" Signed;
    99 Resolve "resolve" Unsigned;
}
