//! A program of its own, since it changes the environment.

use std::net::TcpListener;

#[test]
fn a_silent_server_is_given_up() {
    // SAFETY: this is the only test here, and it has started no thread.
    unsafe { std::env::set_var("GUANACO_RPC_TIMEOUT", "1") };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let remotes = ggml_rpc::Remotes::new(ggml_cpu::registration());
    assert!(remotes.server(&listener.local_addr().unwrap().to_string()).is_none());
}
