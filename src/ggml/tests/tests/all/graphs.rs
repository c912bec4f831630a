use ggml_abi::ggml_tensor_flag::COMPUTE;
use ggml_abi::{ggml_op, ggml_type};
use ggml_core::build::Target::New;
use ggml_core::{TENSOR_OVERHEAD, graph};
use ggml_tests::*;

#[test]
fn sources_come_first_and_uses_are_counted() {
    let context = context();
    let x = floats(*context, &[4]);
    let y = floats(*context, &[4]);
    let square = context.binary(ggml_op::MUL, x, x, New);
    let cast = context.cast(y, ggml_type::F16);
    let sum = context.binary(ggml_op::ADD, square, cast, New);
    let graph = graph_of(*context, &[sum, square]);
    assert_eq!((graph.leafs(), graph.nodes()), (&[x, y][..], &[square, cast, sum][..]));
    assert_eq!([x, square, sum].map(|tensor| graph.use_count(tensor)), [2, 1, 0]);
    assert_eq!((graph::find(graph, b"leaf_1"), graph::node(graph, -1)), (Some(y), sum));

    let copy = context.duplicate_graph(graph, false);
    assert_eq!((copy.nodes(), copy.use_count(x)), (graph.nodes(), 2));
}

#[test]
fn a_branch_is_computed_only_once_something_needs_it() {
    let context = context();
    let inner = context.map(ggml_op::SQR, floats(*context, &[4]), New);
    let outer = context.map(ggml_op::SQRT, inner, New);
    let graph = context.graph(8, false);
    graph::expand_without_computing(graph, outer);
    assert!(!inner.has_flag(COMPUTE) && !outer.has_flag(COMPUTE));
    graph::expand(graph, context.sum(outer));
    assert!(inner.has_flag(COMPUTE) && outer.has_flag(COMPUTE));
    assert_eq!((graph.nodes().len(), graph.use_count(inner)), (3, 1));
}

#[test]
fn a_long_chain_fits_the_stated_overheads_and_needs_no_stack() {
    const LEN: usize = 200_000;
    let context = context_of((LEN + 1) * TENSOR_OVERHEAD + graph::overhead(LEN, false), true);
    let last = (0..LEN).fold(floats(*context, &[1]), |tensor, _| context.map(ggml_op::SQR, tensor, New));
    let graph = context.graph(LEN, false);
    graph::expand(graph, last);
    assert_eq!((graph.nodes().len(), context.used()), (LEN, context.size()));
}

#[test]
fn a_view_of_a_view_refers_to_the_owner() {
    let context = context_of(4096, false);
    let owner = floats(*context, &[4, 3]);
    set(owner, &(0..12).map(|value| value as f32).collect::<Vec<_>>());
    let inner = context.view_1d(context.view_1d(owner, 8, 16), 2, 4);
    assert_eq!((inner.view_src(), inner.view_offs(), get(inner)), (Some(owner), 20, vec![5.0, 6.0]));
    assert_eq!(context.tensor_after(owner).and_then(|next| context.tensor_after(next)), Some(inner));
}

#[test]
fn names_cannot_break_out_of_a_drawing() {
    let context = context();
    let x = floats(*context, &[4]);
    x.set_name(r#"a"b\"#);
    let mut text = Vec::new();
    graph::to_dot(graph_of(*context, &[context.sum(x)]), None, &mut text).unwrap();
    assert!(String::from_utf8(text).unwrap().contains(r#"label="'a\"b\\' f32[4]\nNONE""#));
}
