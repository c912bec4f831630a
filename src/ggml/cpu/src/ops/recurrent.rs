//! Operators that carry a state from token to token: Mamba, RWKV, gated linear attention and the delta net.
//!
//! All have one result: each head's outputs, token by token and sequence by sequence, and then the states. If more
//! than one state is kept, the last ones come first, and room that no token has a state for is left as it was.

use super::math;
use super::node::{Cost, Node};
use super::view::{At, View};

struct Scan {
    /// A head's output for one token.
    width: usize,
    heads: usize,
    tokens: usize,
    sequences: usize,
    /// A head's state is `width` lines of this length.
    depth: usize,
    kept_states: usize,
}

impl Scan {
    /// For heads with a square state, of values that are `[width, head, token of any sequence]`.
    fn square(values: &View, sequences: usize) -> Self {
        let [width, heads, tokens, _] = values.ne;
        Self { width, heads, tokens: tokens / sequences, sequences, depth: width, kept_states: 1 }
    }

    /// `first(head, sequence)` gives the state to start from. `step([head, token, sequence], state, output, spare)`
    /// advances it, with `depth` values to work in.
    fn run<'a>(
        &self,
        node: &Node,
        first: impl Fn(usize, usize) -> &'a [f32] + Sync,
        step: impl Fn(At, &mut [f32], &mut [f32], &mut [f32]) + Sync,
    ) {
        let &Self { width, heads, tokens, sequences, depth, kept_states } = self;
        let (result, size, items) = (node.result.flat(), width * depth, heads * sequences);
        let stored = |age: usize, item: usize| {
            let start = width * tokens * items + (age * items + item) * size;
            result.slice(start..start + size)
        };
        node.workers.for_each(items, Cost::LIGHT.nanos(size * (1 + tokens)), |items, scratch| {
            let [spare] = scratch.slices([depth]);
            for (item, head, sequence) in items.map(|item| (item, item % heads, item / heads)) {
                // SAFETY: an item's states and outputs are its own, and the result is never computed in place.
                unsafe {
                    let state = stored(0, item).elements_mut();
                    state.copy_from_slice(first(head, sequence));
                    for token in 0..tokens {
                        let start = ((sequence * tokens + token) * heads + head) * width;
                        step([head, token, sequence], state, result.slice(start..start + width).elements_mut(), spare);
                        if (1..kept_states).contains(&(tokens - 1 - token)) {
                            stored(tokens - 1 - token, item).write(state);
                        }
                    }
                }
            }
        });
    }

    /// The states of a contiguous operand, head by head and sequence by sequence.
    fn states_in<'a>(&self, states: &View) -> impl Fn(usize, usize) -> &'a [f32] + use<'a> {
        let (all, size, heads) = (states.flat().plain(), self.width * self.depth, self.heads);
        move |head, sequence| &all[(sequence * heads + head) * size..][..size]
    }

    /// A head's values in each of some operands that list all sequences' tokens together.
    fn rows<'a, const N: usize>(&self, operands: &[View; N], [head, token, sequence]: At) -> [&'a [f32]; N] {
        operands.each_ref().map(|operand| operand.row([head, sequence * self.tokens + token, 0]).plain())
    }
}

/// Mamba's selective scan. A head decays at one rate, or at one for each place of a line.
pub fn state_space(node: &Node) {
    let [states, inputs, steps, rates, writers, readers, slots] = node.operands();
    let ([width, heads, tokens, sequences], depth) = (inputs.ne, states.ne[0]);
    let scan = Scan { width, heads, tokens, sequences, depth, kept_states: node.param(0) };
    let (in_slot, heads_per_group) = (scan.states_in(&states), heads / writers.ne[1]);
    let first = |head, sequence| in_slot(head, slots.row([0; 3]).index(sequence, states.ne[3]));
    scan.run(node, first, |at @ [head, token, sequence], state, output, decays| {
        let [writer, reader] = [writers, readers].map(|all| all.row([head / heads_per_group, token, sequence]).plain());
        let step = math::softplus(steps.row([token, sequence, 0]).float(head));
        let (input, rates) = (inputs.row(at).plain(), rates.row([head, 0, 0]).plain());
        vectorized! {
            match rates {
                [rate] => decays.fill(math::exp(step * rate)),
                _ => for (decay, rate) in decays.iter_mut().zip(rates) {
                    *decay = math::exp(step * rate);
                },
            }
            for (line, (output, input)) in state.chunks_exact_mut(depth).zip(output.iter_mut().zip(input)) {
                let input = input * step;
                for (value, (decay, weight)) in line.iter_mut().zip(decays.iter().zip(writer)) {
                    *value = *value * decay + weight * input;
                }
                *output = math::dot(line, reader);
            }
        }
    });
}

/// RWKV 6. The output is read before the state takes the token in, with a bonus for the token itself.
pub fn rwkv6(node: &Node) {
    let [keys, values, receptances, bonuses, decays, states] = node.operands();
    let (scan, bonuses) = (Scan::square(&values, states.ne[1]), bonuses.flat().plain());
    scan.run(node, scan.states_in(&states), |at @ [head, ..], state, output, _| {
        let [key, value, receptance, decay] = scan.rows(&[keys, values, receptances, decays], at);
        output.fill(0.0);
        vectorized! {
            for (place, line) in state.chunks_exact_mut(scan.depth).enumerate() {
                let (key, receptance, decay) = (key[place], receptance[place], decay[place]);
                let bonus = bonuses[head * scan.width + place];
                for (held, (output, value)) in line.iter_mut().zip(output.iter_mut().zip(value)) {
                    *output += (key * value * bonus + *held) * receptance;
                    *held = *held * decay + key * value;
                }
            }
        }
    });
}

pub fn gated_linear_attention(node: &Node) {
    let [keys, values, queries, gates, states] = node.operands();
    let (scan, scale) = (Scan::square(&values, states.ne[1]), node.param::<f32>(0));
    scan.run(node, scan.states_in(&states), |at, state, output, _| {
        let [key, value, query, gate] = scan.rows(&[keys, values, queries, gates], at);
        output.fill(0.0);
        vectorized! {
            for (place, line) in state.chunks_exact_mut(scan.depth).enumerate() {
                let (key, query, gate) = (key[place], query[place] * scale, gate[place]);
                for (held, (output, value)) in line.iter_mut().zip(output.iter_mut().zip(value)) {
                    *held = *held * gate + key * value;
                    *output += *held * query;
                }
            }
        }
    });
}

/// RWKV 7. What a line holds along one vector is written back along another.
pub fn rwkv7(node: &Node) {
    let (operands, states) = (node.operands::<6>(), node.operand(6));
    let scan = Scan::square(&operands[3], states.ne[1]);
    scan.run(node, scan.states_in(&states), |at, state, output, _| {
        let [receptance, decay, key, value, reader, writer] = scan.rows(&operands, at);
        vectorized! {
            for (line, (output, value)) in state.chunks_exact_mut(scan.depth).zip(output.iter_mut().zip(value)) {
                let read = math::dot(line, reader);
                for (held, (decay, (key, writer))) in line.iter_mut().zip(decay.iter().zip(key.iter().zip(writer))) {
                    *held = *held * decay + value * key + read * writer;
                }
                *output = math::dot(line, receptance);
            }
        }
    });
}

/// The state decays, by one gate or by one for each place, and is then moved towards giving the value for the key.
pub fn gated_delta_net(node: &Node) {
    let [queries, keys, values, gates, rates, states] = node.operands();
    let [width, heads, tokens, sequences] = values.ne;
    let (scan, scale) = (
        Scan { width, heads, tokens, sequences, depth: width, kept_states: node.param(0) },
        1.0 / (width as f32).sqrt(),
    );
    scan.run(node, scan.states_in(&states), |at @ [head, token, sequence], state, output, decays| {
        let [query, key] =
            [queries, keys].map(|all| all.row([head % all.ne[1], token, sequence / (sequences / all.ne[3])]).plain());
        let (value, gates, rate) = (values.row(at).plain(), gates.row(at).plain(), rates.row(at).float(0));
        vectorized! {
            match gates {
                [gate] => decays.fill(math::exp(*gate)),
                _ => decays.iter_mut().zip(gates).for_each(#[inline(always)] |(decay, &gate)| *decay = math::exp(gate)),
            }
            for (line, (output, value)) in state.chunks_exact_mut(width).zip(output.iter_mut().zip(value)) {
                line.iter_mut().zip(&*decays).for_each(#[inline(always)] |(held, decay)| *held *= decay);
                math::add_scaled(line, (value - math::dot(line, key)) * rate, key);
                *output = math::dot(line, query) * scale;
            }
        }
    });
}
