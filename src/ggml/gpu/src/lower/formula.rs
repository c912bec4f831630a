//! Element-wise operators. They have no kernel of their own: each is a statement that the kernel before it runs on
//! its results, as `FINISH` in `result.h`.

use std::fmt::Write;

use ggml_abi::{Tensor, ggml_glu_op, ggml_op, ggml_unary_op};

use super::Lowering;
use crate::launch::Call;
use crate::view::View;

/// Where a kernel's results go, and what is done to them on the way.
#[derive(Clone)]
pub struct Output {
    pub view: View,
    statements: String,
    operands: Vec<View>,
    numbers: Vec<f32>,
}

/// A node's value. `a` and `b` are its operands, and `#N` is the float in slot N of its parameters.
fn expression(node: Tensor) -> Option<&'static str> {
    use ggml_op::*;
    Some(match node.op() {
        ADD | ADD_ID => "a + b",
        SUB => "a - b",
        MUL => "a * b",
        DIV => "a / b",
        SQR => "a * a",
        SQRT => "sqrt(a)",
        LOG => "log(a)",
        SIN => "turn_by(a).sine",
        COS => "turn_by(a).cosine",
        SCALE => "a * #0 + #1",
        CLAMP => "max(min(a, #1), #0)",
        LEAKY_RELU => "a > 0.0f ? a : #0 * a",
        FILL => "#0",
        SILU_BACK => "a * sigmoid(b) * (1.0f + b * (1.0f - sigmoid(b)))",
        SIGMOID_BACK => "a * sigmoid(b) * (1.0f - sigmoid(b))",
        UNARY => unary(node.unary_op()?),
        GLU => gated(node.glu_op()?),
        _ => return None,
    })
}

fn unary(function: ggml_unary_op) -> &'static str {
    use ggml_unary_op::*;
    match function {
        ABS => "abs(a)",
        SGN => "a > 0.0f ? 1.0f : a < 0.0f ? -1.0f : 0.0f",
        NEG => "-a",
        STEP => "a > 0.0f ? 1.0f : 0.0f",
        TANH => "exact_tanh(a)",
        ELU => "a > 0.0f ? a : exp_minus_one(a)",
        RELU => "max(a, 0.0f)",
        SIGMOID => "sigmoid(a)",
        GELU => "gelu(a)",
        GELU_QUICK => "gelu_quick(a)",
        GELU_ERF => "gelu_erf(a)",
        SILU => "silu(a)",
        HARDSWISH => "a * hard_sigmoid(a)",
        HARDSIGMOID => "hard_sigmoid(a)",
        EXP => "exp(a)",
        EXPM1 => "exp_minus_one(a)",
        SOFTPLUS => "softplus(a)",
        XIELU => "#3 * a + (a > 0.0f ? #2 * a * a : #1 * (exp_minus_one(min(a, #4)) - a))",
        FLOOR => "floor(a)",
        CEIL => "ceil(a)",
        ROUND => "round_away(a)",
        TRUNC => "trunc(a)",
    }
}

fn gated(function: ggml_glu_op) -> &'static str {
    use ggml_glu_op::*;
    match function {
        REGLU => "a > 0.0f ? a * b : 0.0f",
        GEGLU => "gelu(a) * b",
        GEGLU_ERF => "gelu_erf(a) * b",
        GEGLU_QUICK => "gelu_quick(a) * b",
        SWIGLU => "silu(a) * b",
        SWIGLU_CLAMP => "silu(min(a, #3)) * max(min(b, #3), -#3)",
        SWIGLU_OAI => "gated(min(a, #3), #2 * min(a, #3)) * (max(min(b, #3), -#3) + 1.0f)",
    }
}

pub fn is_elementwise(node: Tensor) -> bool {
    expression(node).is_some()
}

impl Output {
    pub fn plain(view: View) -> Self {
        Self { view, statements: String::new(), operands: Vec::new(), numbers: Vec::new() }
    }

    /// Adds each result to what its place holds.
    pub fn accumulating(view: View, terms: View) -> Self {
        let mut output = Self::plain(view);
        output.statements = format!("x = {} + {};", output.read(view), output.read(terms));
        output
    }

    pub fn filled(view: View, value: f32) -> Self {
        Self { statements: "x = p.number0;".into(), numbers: vec![value], ..Self::plain(view) }
    }

    fn name(&mut self, operand: View) -> String {
        self.operands.push(operand);
        format!("OPERAND{}", self.operands.len() - 1)
    }

    fn read(&mut self, operand: View) -> String {
        let needs_no_division = operand.ne.iter().zip(self.view.ne).all(|(&len, whole)| len == 1 || len == whole);
        format!("{}({}, at)", if needs_no_division { "get" } else { "get_repeated" }, self.name(operand))
    }

    pub fn attach(&self, mut call: Call) -> Call {
        for (index, &operand) in self.operands.iter().enumerate() {
            call = call.reads(&format!("OPERAND{index}"), operand);
        }
        for (index, &number) in self.numbers.iter().enumerate() {
            call = call.number(&format!("number{index}"), number);
        }
        call.define("FINISH", &self.statements).writes("RESULT", self.view)
    }
}

impl Lowering<'_> {
    /// The output of a chain of element-wise nodes, of which the first may use the kernel's own `value` and `partner`.
    pub(super) fn formula(
        &self,
        chain: &[Tensor],
        mut value: Option<Tensor>,
        partner: Option<Tensor>,
    ) -> Option<Output> {
        let mut output = Output::plain(self.view(chain.last().copied().or(value)?)?);
        for &node in chain {
            let mut term = |index| match node.src(index)? {
                source if Some(source) == value => Some("x".to_owned()),
                source if Some(source) == partner => Some("partner".to_owned()),
                source => Some(output.read(self.view(source)?)),
            };
            let terms = match (node.op(), node.src(1)) {
                (ggml_op::FILL, _) => vec![],
                (ggml_op::ADD_ID, _) => {
                    let (rows, [biases, ids]) = (term(0)?, [1, 2].map(|index| self.view(node.src(index)?)));
                    vec![rows, format!("bias_by_id({}, {}, at)", output.name(biases?), output.name(ids?))]
                }
                (ggml_op::GLU, None) => {
                    let (both, ne, is_swapped) = (self.view(node.src(0)?)?, node.ne(), node.param::<bool>(1));
                    let half = |is_second| both.part([usize::from(is_second) * ne[0], 0, 0, 0], ne);
                    vec![output.read(half(is_swapped)), output.read(half(!is_swapped))]
                }
                (_, None) => vec![term(0)?],
                (_, Some(_)) => vec![term(0)?, term(1)?],
            };
            let mut expression = expression(node)?.to_owned();
            for slot in 0..5 {
                if expression.contains(&format!("#{slot}")) {
                    expression = expression.replace(&format!("#{slot}"), &format!("p.number{}", output.numbers.len()));
                    output.numbers.push(node.param(slot));
                }
            }
            let terms: String =
                ["a", "b"].iter().zip(terms).map(|(name, term)| format!("float {name} = {term}; ")).collect();
            let _ = write!(output.statements, "{{ {terms}x = {expression}; }} ");
            value = Some(node);
        }
        Some(output)
    }

    /// An output that needs no kernel's value.
    pub(super) fn evaluate(&mut self, output: &Output) -> Option<()> {
        self.each_element(Call::new("rearrange.c").flag("FORMULA"), output)
    }
}
