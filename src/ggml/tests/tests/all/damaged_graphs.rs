//! A server on the CPU gets nodes of many operators, first as they were built and then with fields changed at random.

use std::net::TcpListener;
use std::thread;

use ::ggml_backend::{Device, transfer};
use ggml_abi::ggml_op::*;
use ggml_abi::ggml_type::*;
use ggml_abi::*;
use ggml_core::build::Pooling;
use ggml_core::build::Target::New;
use ggml_core::{Context, graph};
use ggml_ops::{ConvParams, FlashAttnExt, Region, RopeParams};
use ggml_rpc::{Remotes, Server};
use ggml_tests::*;

/// Each makes one node.
const RECIPES: &[fn(Context) -> Tensor] = &[
    |c| c.binary(ADD, floats(c, &[32, 4, 2]), floats(c, &[32, 2]), New),
    |c| c.add_id(floats(c, &[8, 2, 3]), floats(c, &[8, 4]), indices(c, 2, 3)),
    |c| c.unary(ggml_unary_op::GELU, floats(c, &[33, 3]), New),
    |c| c.glu(ggml_glu_op::SWIGLU, floats(c, &[64, 3]), None),
    |c| c.group_norm(floats(c, &[4, 4, 6]), 3, 1e-5, New),
    |c| c.soft_max(floats(c, &[32, 2, 2]), Some(floats(c, &[32, 2])), 1.0, 1.0, New),
    |c| c.argsort(floats(c, &[32, 2]), ggml_sort_order::DESC),
    |c| c.top_k(floats(c, &[32, 2]), 4),
    |c| c.cpy(floats(c, &[32, 4]), c.tensor(Q8_0, [64, 2, 1, 1])),
    |c| c.concat(floats(c, &[32, 2]), floats(c, &[32, 3]), 1),
    |c| c.repeat(floats(c, &[32, 1]), [64, 2, 2, 1]),
    |c| c.acc(floats(c, &[32, 4]), floats(c, &[8, 2]), Region { strides: [128, 512, 512], offset: 4 }, New),
    |c| c.pad(floats(c, &[8, 3]), [[1, 2], [0, 1], [0, 0], [0, 0]], true),
    |c| c.roll(floats(c, &[8, 3]), [2, -1, 0, 0]),
    |c| c.get_rows(c.tensor(Q4_0, [32, 4, 1, 1]), indices(c, 3, 1)),
    |c| c.set_rows(c.tensor(F16, [32, 4, 1, 1]), floats(c, &[32, 2]), indices(c, 2, 1)),
    |c| c.mul_mat(c.tensor(Q4_0, [64, 9, 2, 1]), floats(c, &[64, 5, 4])),
    |c| c.mul_mat(floats(c, &[32, 32]), floats(c, &[32, 3])),
    |c| c.mul_mat_id(c.tensor(F16, [32, 4, 4, 1]), floats(c, &[32, 1, 3]), indices(c, 2, 3)),
    |c| c.out_prod(floats(c, &[32, 3]), floats(c, &[4, 3])),
    |c| c.solve_tri(floats(c, &[4, 4]), floats(c, &[2, 4])),
    |c| c.rope(floats(c, &[32, 2, 3]), indices(c, 3, 1), None, RopeParams::plain(16, 2), New),
    |c| attention(c, None),
    |c| attention(c, Some(indices(c, 8, 1))),
    |c| c.ssm_conv(floats(c, &[6, 4]), floats(c, &[3, 4])),
    |c| {
        let [states, x, dt, a, b, other] = [&[4, 2, 2, 2][..], &[2, 2, 3], &[2, 3], &[1, 2], &[4, 1, 3], &[4, 1, 3]];
        let [states, x, dt, a, b, other] = [states, x, dt, a, b, other].map(|ne| floats(c, ne));
        c.ssm_scan([states, x, dt, a, b, other, indices(c, 1, 1)], 2)
    },
    |c| c.rwkv_wkv7(std::array::from_fn(|at| floats(c, if at < 6 { &[4, 2, 3] } else { &[32] }))),
    |c| {
        c.gated_delta_net(
            [[4, 2, 3], [4, 2, 3], [4, 2, 3], [1, 2, 3], [1, 2, 3], [4, 4, 2]].map(|ne| floats(c, &ne)),
            2,
        )
    },
    |c| c.im2col(floats(c, &[3, 3, 2]), floats(c, &[6, 6, 2]), WINDOW, true, F16),
    |c| c.conv_2d_direct(floats(c, &[3, 3, 2, 4]), floats(c, &[6, 6, 2]), WINDOW),
    |c| c.conv_2d_dw_direct(floats(c, &[3, 3, 1, 2]), floats(c, &[6, 6, 2]), WINDOW),
    |c| c.conv_transpose_2d(floats(c, &[3, 3, 2, 2]), floats(c, &[4, 4, 2]), 2),
    |c| {
        c.pool_2d(
            floats(c, &[6, 6]),
            Pooling { kind: ggml_op_pool::MAX, size: [2; 2], stride: [2; 2], padding: [0.5; 2] },
        )
    },
    |c| c.upscale(floats(c, &[3, 3]), 2, ggml_scale_mode::BILINEAR as u32),
    |c| c.win_unpart(floats(c, &[4, 2, 2, 4]), 3, 3, 2),
    |c| c.top_k_mask(floats(c, &[8, 2]), indices(c, 3, 2), None, None, None),
    |c| c.get_rows_back(floats(c, &[8, 3]), indices(c, 3, 1), floats(c, &[8, 4])),
];

const WINDOW: ConvParams<2> = ConvParams { stride: [1; 2], padding: [1; 2], dilation: [1; 2] };

fn indices(context: Context, len: usize, rows: usize) -> Tensor {
    context.tensor(I32, [len, rows, 1, 1])
}

fn attention(context: Context, kv_rows: Option<Tensor>) -> Tensor {
    let [k, v, mask] = [[32, 8, 1, 1], [32, 8, 1, 1], [8, 3, 1, 1]].map(|ne| context.tensor(F16, ne));
    context.flash_attn_ext(FlashAttnExt {
        mask: Some(mask),
        kv_rows,
        ..FlashAttnExt::new(floats(context, &[32, 3, 2]), k, v)
    })
}

fn damage(node: Tensor, random: &mut Random) {
    const NUMBERS: [i32; 12] = [0, 1, 2, 3, 4, 8, 32, 64, -1, -4, 1 << 20, i32::MIN];
    let tensors: Vec<Tensor> = node.sources().chain([node]).collect();
    let tensor = tensors[random.below(tensors.len())];
    let other = tensors[random.below(tensors.len())];
    let dim = random.below(4);
    let number = NUMBERS[random.below(NUMBERS.len())];
    let mut fields = tensor.read();
    match random.below(10) {
        0 => fields.ne[dim] = i64::from(number.unsigned_abs() >> 1),
        1 => fields.nb[dim] = number.unsigned_abs() as usize,
        // Any length is in bounds if its stride is 0.
        2 => {
            fields.ne[dim] = i64::from(number as u32);
            fields.nb[dim] = 0;
        }
        3 => fields.r#type = [F32, F16, BF16, I32, I64, I8, Q8_0, Q4_0, Q8_1][random.below(9)].into(),
        4 => fields.data = other.data().wrapping_add(random.below(3) * 2).cast(),
        5 => return node.set_src(random.below(7), (other != node && dim > 0).then_some(other)),
        6 => return node.set_op(ggml_op::from_int(random.below(110) as i32).unwrap_or(DUP)),
        _ => {
            let mut slots = node.op_params();
            slots[random.below(16) >> random.below(3)] = number;
            return node.set_op_params(slots);
        }
    }
    // SAFETY: the tensor is only described to a server, which checks it.
    unsafe { tensor.as_ptr().write(fields) };
}

/// Whether the server computed the node. If so, it must have written nothing else.
fn attempt(device: Device, recipe: fn(Context) -> Tensor, change: impl FnOnce(Tensor)) -> bool {
    let backend = start(device);
    let context = context_of(1 << 15, true);
    let node = recipe(*context);
    let all = context.tensor(I8, [0, 1, 1, 1]);
    let buffer = allocate(*context, device.buffer_type()).unwrap();
    // SAFETY: the tensor is exactly the buffer.
    unsafe {
        all.set_shape([buffer.size(), 1, 1, 1], all.nb());
        all.set_storage(buffer.as_ptr(), buffer.base());
    }
    let before: Vec<u8> = (0..buffer.size()).map(|at| u8::from(at % 8 == 0)).collect();
    transfer::write(all, 0, &before);
    let graph = context.graph(8, false);
    ggml_core::tensor::mark_output(node);
    graph::expand(graph, node);

    change(node);
    if backend.compute(graph).is_err() {
        return false;
    }
    let mut after = vec![0; before.len()];
    transfer::read(all, 0, &mut after);
    let start = node.data().addr() - buffer.base().addr();
    let stray = (0..before.len()).find(|&at| before[at] != after[at] && !(start..start + node.n_bytes()).contains(&at));
    assert_eq!(stray, None, "{:?} wrote outside {node:?}", node.op_name());
    true
}

fn served_cpu() -> Device {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || Server { devices: vec![cpu_device()], n_threads: 1, cache: None }.serve(&listener));
    Remotes::new(ggml_cpu::registration()).server(&address).unwrap().device(0).unwrap()
}

#[test]
fn a_result_lies_over_an_operand_only_if_the_operator_works_in_place() {
    let device = served_cpu();
    // SAFETY: the operand has as many bytes, in the same buffer.
    let overlay = |node: Tensor| unsafe { node.set_storage(node.buffer(), node.src(0).unwrap().data()) };
    assert!(attempt(device, |c| c.binary(ADD, floats(c, &[8, 8]), floats(c, &[8, 8]), New), overlay));
    assert!(!attempt(device, |c| c.mul_mat(floats(c, &[8, 8]), floats(c, &[8, 8])), overlay));
}

#[test]
fn no_node_makes_a_server_write_astray_or_end() {
    let device = served_cpu();
    let rounds = std::env::var("TEST_ROUNDS").map_or(40, |rounds| rounds.parse().unwrap());
    let mut random = Random(1);
    let mut n_computed = 0;
    for (index, &recipe) in RECIPES.iter().enumerate() {
        assert!(attempt(device, recipe, |_| {}), "recipe {index} was refused as it is");
        for round in 0..rounds {
            let change = |node| {
                for _ in 0..=round % 2 {
                    damage(node, &mut random);
                }
            };
            n_computed += usize::from(attempt(device, recipe, change));
        }
    }
    assert!((1..9).contains(&(10 * n_computed / (rounds * RECIPES.len()))), "{n_computed} nodes were computed");
}
