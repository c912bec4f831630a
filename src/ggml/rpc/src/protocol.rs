//! The messages. Numbers are in the byte order of both machines, and structs have no padding.
//!
//! A request is its command's byte, its length in 8 bytes, and its body. A reply is a length and a body. Requests are
//! served in order, and many have no reply. There is no message for an error: the server closes the connection.

use std::io::{self, Read};

use bytemuck::{Pod, Zeroable};
use ggml_abi::{GGML_MAX_DIMS, GGML_MAX_NAME, GGML_MAX_SRC};

/// Both ends forget a device's graphs when a new one would be one too many.
pub const MAX_CACHED_GRAPHS: usize = 1024;

/// In the server's [`Greeting`]: it keeps weights on disk, so ask before sending large ones.
pub const HAS_CACHE: u8 = 1;

/// The start of a request's body.
pub trait Request: Pod {
    const COMMAND: u8;
}

macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident $(= $command:literal)? { $($(#[$field_doc:meta])* $field:ident: $ty:ty),* $(,)? })+) => {$(
        $(#[$doc])*
        #[repr(C, packed)]
        #[derive(Clone, Copy, Pod, Zeroable)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $ty),*
        }

        $(impl Request for $name {
            const COMMAND: u8 = $command;
        })?
    )+};
}

messages! {
    /// A tensor. Other tensors appear as their `id`, and 0 is none.
    Description {
        id: u64,
        ty: u32,
        /// The server's handle, or 0 if the tensor is not on this server.
        buffer: u64,
        ne: [u32; GGML_MAX_DIMS],
        nb: [u32; GGML_MAX_DIMS],
        op: u32,
        op_params: [i32; 16],
        flags: i32,
        src: [u64; GGML_MAX_SRC],
        view_src: u64,
        view_offs: u64,
        /// An address at or after the buffer's base.
        data: u64,
        name: [u8; GGML_MAX_NAME],
        use_count: i32,
    }

    /// The first request, answered by a [`Greeting`]. Transports other than TCP would be offered here.
    Hello = 14 { transports: [u8; 24] }
    Greeting { major: u8, minor: u8, patch: u8, flags: u8, transports: [u8; 24] }

    /// Answered by a `u32`.
    CountDevices = 15 {}
    /// Answered by the free and the total bytes.
    GetMemory = 11 { device: u32 }
    /// Answered by a `u64`.
    GetAlignment = 1 { device: u32 }
    /// Answered by a `u64`.
    GetMaxSize = 2 { device: u32 }
    /// Answered by a `u64`.
    GetAllocSize = 13 { device: u32, tensor: Description, sources: [Description; GGML_MAX_SRC] }

    /// Answered by a handle, which is 0 on failure, and a size.
    Allocate = 0 { device: u32, size: u64 }
    /// Answered by a `u64`.
    GetBase = 3 { buffer: u64 }
    Free = 4 { buffer: u64 }
    Clear = 5 { buffer: u64, value: u8 }

    InitTensor = 12 { tensor: Description }
    Fill = 17 { tensor: Description, offset: u64, size: u64, value: u8 }
    /// Followed by the bytes. `keep` asks the server to put them in its cache too.
    Set = 6 { tensor: Description, keep: u8, offset: u64 }
    /// Answered by a byte that says whether the cache had data with this [`hash`].
    SetFromCache = 7 { tensor: Description, offset: u64, hash: u64 }
    /// Answered by the bytes.
    Get = 8 { tensor: Description, offset: u64, size: u64 }
    /// Followed by `count` ranges of `size` bytes.
    SetRows = 18 { tensor: Description, offset: u64, size: u64, count: u64, stride: u64 }
    /// Answered by `count` ranges of `size` bytes.
    GetRows = 19 { tensor: Description, offset: u64, size: u64, count: u64, stride: u64 }
    /// Answered by a byte that says whether the server could copy.
    CopyTensor = 9 { src: Description, dst: Description }

    /// Followed by the nodes' ids, a `u32` and that many [`Description`]s. A graph with a `uid` is kept.
    Compute = 10 { device: u32, uid: u64, n_nodes: u32 }
    Recompute = 16 { device: u32, uid: u64 }

    /// Asks servers to add up tensors among themselves. Answered by a byte that says whether they will.
    JoinGroup = 20 { device: u32, rank: u32, size: u32, port: u32, host: [u8; 64] }
    LeaveGroup = 22 { device: u32 }
}

pub fn read<T: Pod>(mut source: impl Read) -> io::Result<T> {
    let mut value = T::zeroed();
    source.read_exact(bytemuck::bytes_of_mut(&mut value))?;
    Ok(value)
}

/// A message that breaks the protocol.
pub fn invalid(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

/// FNV-1a, which names data in a server's cache.
pub fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_have_the_protocols_sizes() {
        let sizes = [size_of::<Description>(), size_of::<Greeting>(), size_of::<Set>(), size_of::<Compute>()];
        assert_eq!(sizes, [296, 28, 305, 16]);
    }

    #[test]
    fn the_hash_is_fnv_1a() {
        assert_eq!(hash(b"foobar"), 0x8594_4171_f739_67e8);
    }
}
