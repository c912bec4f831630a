//! The constants of `ggml-rpc.h`.

/// A client and a server must agree on this.
pub const RPC_PROTO_MAJOR_VERSION: u8 = 10;
/// A client refuses a server that is ahead of it in this.
pub const RPC_PROTO_MINOR_VERSION: u8 = 0;
/// Changes with the list of operators.
pub const RPC_PROTO_PATCH_VERSION: u8 = 2;
/// A bound on servers that programs size arrays by. The library has none.
pub const GGML_RPC_MAX_SERVERS: usize = 16;
