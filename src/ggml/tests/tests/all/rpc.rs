//! A client and a server in one process, on the loopback interface.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;

use ggml_abi::{ggml_op, ggml_status};
use ggml_backend::Device;
use ggml_rpc::{Remotes, Server};
use ggml_tests::*;

/// A server of one simulated device.
struct Running {
    address: String,
    connections: Arc<Mutex<Vec<TcpStream>>>,
    /// Why it closed connections.
    complaints: Arc<Mutex<Vec<String>>>,
}

impl Running {
    fn new(cache: Option<PathBuf>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let running = Self {
            address: listener.local_addr().unwrap().to_string(),
            connections: Arc::default(),
            complaints: Arc::default(),
        };
        let (device, _) = mock::device(mock::Options { unsupported: &[ggml_op::LOG], ..Default::default() });
        let server = Arc::new(Server { devices: vec![device], n_threads: 1, cache });
        let connections = running.connections.clone();
        let complaints = running.complaints.clone();
        thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                connections.lock().unwrap().push(stream.try_clone().unwrap());
                let server = server.clone();
                let complaints = complaints.clone();
                thread::spawn(move || {
                    let result = server.serve_client(stream.try_clone().unwrap());
                    complaints.lock().unwrap().extend(result.err().map(|error| error.to_string()));
                    stream.shutdown(Shutdown::Both)
                });
            }
        });
        running
    }

    fn device(&self) -> Device {
        Remotes::new(ggml_cpu::registration()).server(&self.address).unwrap().device(0).unwrap()
    }

    fn drop_all_clients(&self) {
        for stream in self.connections.lock().unwrap().drain(..) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

#[test]
fn graphs_give_the_same_results_on_servers() {
    let servers = [Running::new(None), Running::new(None)];
    let owned = [start(servers[0].device()), start(servers[1].device()), cpu()];
    let backends = owned.each_ref().map(|backend| **backend);
    assert_eq!(backends[0].device().memory(), (1 << 30, 2 << 30));
    for pipelined in [false, true] {
        let scheduler = scheduler(&backends, pipelined);
        // Some replies are larger than what the sockets hold.
        for (seed, side) in (0..8).zip([5, 300, 7, 9].into_iter().cycle()) {
            let random_graph = RandomGraph::new(seed, side);
            let mut random = Random(seed);
            scheduler.reset();
            let work = random_graph.graph.nodes().iter().filter(|node| !node.op().is_view());
            for &node in work {
                scheduler.assign(node, backends[random.below(3)]);
            }
            scheduler.allocate(random_graph.graph).unwrap();
            for inputs in [1, 2] {
                random_graph.set_inputs(inputs);
                scheduler.compute(random_graph.graph).unwrap();
                assert_close(&random_graph.results(), &RandomGraph::expected(seed, side, inputs), 1e-4);
                // A server may forget its graphs with any buffer.
                drop(backends[seed as usize % 2].device().buffer_type().alloc(64));
            }
        }
    }
    assert!(servers.iter().all(|server| server.complaints.lock().unwrap().is_empty()));
}

#[test]
fn a_server_that_dies_fails_the_computation_and_can_be_used_again() {
    let server = Running::new(None);
    let device = server.device();
    for _ in 0..2 {
        let remote = start(device);
        let random_graph = RandomGraph::new(1, 4);
        let _buffer = weights(*random_graph.context, device.buffer_type(), 1);
        remote.compute(random_graph.graph).unwrap();
        assert!(random_graph.results().iter().all(|value| value.is_finite()));
        server.drop_all_clients();
        assert_eq!(remote.compute(random_graph.graph), Err(ggml_status::FAILED));
        assert!(random_graph.results().iter().all(|value| value.is_nan()));
    }
}

#[test]
fn an_address_without_a_server_gives_no_devices() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let other = thread::spawn(move || listener.accept().unwrap().0.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n"));
    let remotes = Remotes::new(ggml_cpu::registration());
    assert!(remotes.server(&address).is_none() && remotes.server("no port").is_none());
    other.join().unwrap().unwrap();
}

#[test]
fn large_weights_come_from_the_cache_unless_it_is_damaged() {
    let folder = crate::scratch("rpc-cache");
    let device = Running::new(Some(folder.clone())).device();
    let load = || {
        let context = context();
        let matrix = floats(*context, &[1024, 2600]);
        let _buffer = weights(*context, device.buffer_type(), 1);
        assert!(get(matrix) == Random(1).values(1024 * 2600));
        let [file] =
            folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>().try_into().unwrap();
        let metadata = file.metadata().unwrap();
        (file, std::os::unix::fs::MetadataExt::ino(&metadata), metadata.len())
    };
    let first = load();
    assert_eq!(load(), first, "the file is not written again");
    std::fs::write(&first.0, b"damaged").unwrap();
    assert_eq!(load().2, first.2);
}

fn message(command: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&[command][..], &(body.len() as u64).to_ne_bytes(), &body].concat()
}

/// The handle and address of a connection's first buffer.
const BUFFER: u64 = 1 << 20;

/// A vector of `F32` in that buffer, with the id 1, which is its own first source.
fn vector(len: u32, offset: u64, op: ggml_op) -> Vec<u8> {
    let mut bytes = vec![0; 296];
    let mut put = |at: usize, field: &[u8]| bytes[at..][..field.len()].copy_from_slice(field);
    put(0, &1u64.to_ne_bytes());
    put(12, &BUFFER.to_ne_bytes());
    put(20, bytemuck::cast_slice(&[len, 1, 1, 1, 4, 4 * len, 4 * len, 4 * len, op as u32]));
    put(120, &(ggml_abi::ggml_tensor_flag::COMPUTE as u32).to_ne_bytes());
    put(124, &1u64.to_ne_bytes());
    put(220, &(BUFFER + offset).to_ne_bytes());
    bytes
}

#[test]
fn a_bad_message_closes_only_its_connection() {
    let server = Running::new(None);
    let bystander = start(server.device());
    let random_graph = RandomGraph::new(1, 4);
    let _buffer = weights(*random_graph.context, bystander.device().buffer_type(), 1);
    let words = |words: &[u64]| bytemuck::cast_slice::<u64, u8>(words).to_vec();
    let compute = |node: u64, tensor: &[u8]| {
        message(10, &[&[0; 12], &1u32.to_ne_bytes(), &words(&[node]), &1u32.to_ne_bytes(), tensor])
    };
    let plain = vector(16, 0, ggml_op::NONE);
    for (bad, complaint) in [
        (message(99, &[]), "no command 99"),
        (message(1, &[&[0; 3]]), "too short"),
        (message(1, &[&[0; 5]]), "too long"),
        (message(1, &[&7u32.to_ne_bytes()]), "no device 7"),
        (message(4, &[&words(&[BUFFER + 1])]), "no buffer"),
        (message(8, &[&vector(16, 4, ggml_op::NONE), &words(&[0, 4])]), "does not lie in its buffer"),
        (message(8, &[&plain, &words(&[u64::MAX, 2])]), "does not have 2 bytes"),
        (message(6, &[&plain, &[0], &words(&[60]), &[0; 8]]), "does not have 8 bytes"),
        (message(19, &[&plain, &words(&[0, 4, u64::MAX, 0])]), "rows overlap"),
        (message(16, &[&[0; 4], &words(&[5])]), "no graph 5"),
        ([&[10][..], &words(&[1 << 40]), &[0; 16]].concat(), "over the limit"),
        (compute(1, &plain[..100]), "do not match"),
        (compute(2, &plain), "no tensor 0x2"),
        (compute(1, &vector(16, 0, ggml_op::ADD)), "needs all of its sources"),
        (compute(1, &vector(16, 0, ggml_op::CUSTOM)), "an operator that is built in"),
        (compute(1, &vector(16, 0, ggml_op::LOG)), "cannot compute"),
        (compute(1, &vector(16, 0, ggml_op::SUM)), "it should be"),
        (compute(1, &vector(8, 2, ggml_op::SQR)), "not in place"),
    ] {
        let mut stream = TcpStream::connect(&server.address).unwrap();
        stream.write_all(&[message(14, &[&[0; 24]]), message(0, &[&[0; 4], &words(&[64])]), bad].concat()).unwrap();
        let _ = stream.read_to_end(&mut Vec::new());
        let found = server.complaints.lock().unwrap().pop().unwrap_or_default();
        assert!(found.contains(complaint), "'{found}' is not about '{complaint}'");
    }
    assert_eq!(bystander.compute(random_graph.graph), Ok(()));
}
