//! Element-wise operators. They have no kernel of their own: each is a statement in the epilogue of the kernel before
//! it, which is `EPILOGUE` in `epilogue.h`.

use ggml_abi::{Tensor, ggml_glu_op, ggml_op, ggml_unary_op};
use ggml_ops::{Glu, Op, Unary};

use super::Lowering;
use crate::{Call, View};

/// Where a kernel's results go, and the epilogue that is applied to each first.
#[derive(Clone)]
pub struct Output {
    pub view: View,
    statements: String,
    operands: Vec<View>,
    scalars: Vec<f32>,
}

/// The operators that [`Chain::append`] takes.
pub fn is_elementwise(node: Tensor) -> bool {
    use ggml_op::*;
    matches!(node.op(), ADD | ADD_ID | SUB | MUL | DIV | SQR | SQRT | LOG | SIN | COS | SCALE | CLAMP)
        || matches!(node.op(), LEAKY_RELU | FILL | SILU_BACK | SIGMOID_BACK | UNARY | GLU)
}

impl Output {
    /// With no epilogue.
    pub fn plain(view: View) -> Self {
        Self { view, statements: String::new(), operands: Vec::new(), scalars: Vec::new() }
    }

    /// Adds `terms` to what the view holds.
    pub(super) fn accumulating(view: View, terms: View) -> Self {
        let mut output = Self::plain(view);
        output.statements = format!("x = {} + {};", output.element(view), output.element(terms));
        output
    }

    pub(super) fn filled(view: View, value: f32) -> Self {
        let mut output = Self::plain(view);
        output.statements = format!("x = {};", output.scalar(value));
        output
    }

    /// Multiplies by `factors`.
    pub(super) fn scaled(view: View, factors: View) -> Self {
        let mut output = Self::plain(view);
        output.statements = format!("x = x * {};", output.element(factors));
        output
    }

    /// For a kernel that does not compute `gate_value` itself.
    pub(super) fn with_gate_values(mut self, gate_values: View) -> Self {
        self.statements = format!("gate_value = {}; {}", self.element(gate_values), self.statements);
        self
    }

    /// The same epilogue on other memory.
    pub(crate) fn moved(&self, view: View, move_operand: impl FnMut(View) -> View) -> Self {
        Self { view, operands: self.operands.iter().copied().map(move_operand).collect(), ..self.clone() }
    }

    /// All that it puts in a kernel's source.
    pub(crate) fn signature(&self) -> String {
        let types: Vec<_> = self.operands.iter().chain([&self.view]).map(|view| view.ty).collect();
        format!("{} {types:?}", self.statements)
    }

    /// Whether a kernel must store its results through `emit`.
    pub fn has_epilogue(&self) -> bool {
        !self.statements.is_empty()
    }

    /// Gives a call its `RESULT`, its `EPILOGUE`, and what that reads.
    pub fn attach(&self, call: Call) -> Call {
        self.attach_epilogue(call, "").writes("RESULT", self.view)
    }

    /// Gives a call only the `EPILOGUE` and what that reads, with a prefix to their names.
    pub fn attach_epilogue(&self, mut call: Call, prefix: &str) -> Call {
        for (index, &operand) in self.operands.iter().enumerate() {
            call = call.reads(&format!("{prefix}OPERAND{index}"), operand);
        }
        for (index, &scalar) in self.scalars.iter().enumerate() {
            call = call.float(&format!("{prefix}scalar{index}"), scalar);
        }
        let statements = self
            .statements
            .replace("OPERAND", &format!("{prefix}OPERAND"))
            .replace("p.scalar", &format!("p.{prefix}scalar"));
        call.define(&format!("{prefix}EPILOGUE"), statements)
    }

    /// The kernel's name for a tensor.
    fn operand(&mut self, operand: View) -> String {
        self.operands.push(operand);
        format!("OPERAND{}", self.operands.len() - 1)
    }

    /// The kernel's name for a number. It is a parameter, so that another value needs no other kernel.
    fn scalar(&mut self, value: f32) -> String {
        self.scalars.push(value);
        format!("p.scalar{}", self.scalars.len() - 1)
    }

    /// An expression for an operand's element at the result's coordinates.
    fn element(&mut self, operand: View) -> String {
        let broadcasts = operand.ne.iter().zip(self.view.ne).all(|(&len, whole)| len == 1 || len == whole);
        format!("{}({}, at)", if broadcasts { "get" } else { "get_repeated" }, self.operand(operand))
    }

    /// An expression in `a`.
    fn unary(&mut self, op: Unary<Tensor>) -> String {
        use ggml_unary_op::*;
        let expression = match op.function {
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
            FLOOR => "floor(a)",
            CEIL => "ceil(a)",
            ROUND => "round_away(a)",
            TRUNC => "trunc(a)",
            XIELU => {
                let alpha_n = self.scalar(op.xielu.alpha_n);
                let alpha_p = self.scalar(op.xielu.alpha_p);
                let beta = self.scalar(op.xielu.beta);
                let eps = self.scalar(op.xielu.eps);
                &format!("{beta} * a + (a > 0.0f ? {alpha_p} * a * a : {alpha_n} * (exp_minus_one(min(a, {eps})) - a))")
            }
        };
        expression.into()
    }

    /// An expression in the gate, `a`, and in `b`.
    fn glu(&mut self, op: Glu<Tensor>) -> String {
        use ggml_glu_op::*;
        let expression = match op.function {
            REGLU => "a > 0.0f ? a * b : 0.0f",
            GEGLU => "gelu(a) * b",
            GEGLU_ERF => "gelu_erf(a) * b",
            GEGLU_QUICK => "gelu_quick(a) * b",
            SWIGLU => "silu(a) * b",
            SWIGLU_CLAMP => {
                let limit = self.scalar(op.limit);
                &format!("silu(min(a, {limit})) * max(min(b, {limit}), -{limit})")
            }
            SWIGLU_OAI => {
                let alpha = self.scalar(op.alpha);
                let limit = self.scalar(op.limit);
                &format!("gated(min(a, {limit}), {alpha} * min(a, {limit})) * (max(min(b, {limit}), -{limit}) + 1.0f)")
            }
        };
        expression.into()
    }
}

/// An epilogue in the making.
struct Chain<'a> {
    lowering: &'a Lowering<'a>,
    output: Output,
    /// The node whose value the kernel has in `x`.
    value: Option<Tensor>,
    /// The node whose value the kernel has in `gate_value`.
    gate: Option<Tensor>,
}

impl Chain<'_> {
    fn term(&mut self, source: Tensor) -> Option<String> {
        if Some(source) == self.value {
            Some("x".into())
        } else if Some(source) == self.gate {
            Some("gate_value".into())
        } else {
            Some(self.output.element(self.lowering.view(source)?))
        }
    }

    /// Statements that set `x` to an expression in `a`.
    fn of_one(&mut self, a: Tensor, expression: &str) -> Option<String> {
        Some(format!("float a = {}; x = {expression};", self.term(a)?))
    }

    /// Statements that set `x` to an expression in `a` and `b`.
    fn of_two(&mut self, a: Tensor, b: Tensor, expression: &str) -> Option<String> {
        Some(format!("float a = {}; float b = {}; x = {expression};", self.term(a)?, self.term(b)?))
    }

    fn append(&mut self, node: Tensor) -> Option<()> {
        let output = &mut self.output;
        let statements = match Op::decode(node).ok()? {
            Op::Add(op) => self.of_two(op.a, op.b, "a + b")?,
            Op::Sub(op) => self.of_two(op.a, op.b, "a - b")?,
            Op::Mul(op) => self.of_two(op.a, op.b, "a * b")?,
            Op::Div(op) => self.of_two(op.a, op.b, "a / b")?,
            Op::Sqr(op) => self.of_one(op.a, "a * a")?,
            Op::Sqrt(op) => self.of_one(op.a, "sqrt(a)")?,
            Op::Log(op) => self.of_one(op.a, "log(a)")?,
            Op::Sin(op) => self.of_one(op.a, "sin_cos(a).sine")?,
            Op::Cos(op) => self.of_one(op.a, "sin_cos(a).cosine")?,
            Op::SiluBack(op) => {
                self.of_two(op.gradient, op.input, "a * sigmoid(b) * (1.0f + b * (1.0f - sigmoid(b)))")?
            }
            Op::SigmoidBack(op) => self.of_two(op.gradient, op.input, "a * sigmoid(b) * (1.0f - sigmoid(b))")?,
            Op::Fill(op) => format!("x = {};", output.scalar(op.value)),
            Op::AddId(op) => {
                let table = output.operand(self.lowering.view(op.table)?);
                let ids = output.operand(self.lowering.view(op.ids)?);
                self.of_one(op.a, &format!("a + add_id_row({table}, {ids}, at)"))?
            }
            Op::Scale(op) => {
                let expression = format!("a * {} + {}", output.scalar(op.scale), output.scalar(op.bias));
                self.of_one(op.a, &expression)?
            }
            Op::Clamp(op) => {
                let expression = format!("max(min(a, {}), {})", output.scalar(op.max), output.scalar(op.min));
                self.of_one(op.a, &expression)?
            }
            Op::LeakyRelu(op) => {
                let expression = format!("a > 0.0f ? a : {} * a", output.scalar(op.negative_slope));
                self.of_one(op.a, &expression)?
            }
            Op::Unary(op) => {
                let expression = output.unary(op);
                self.of_one(op.a, &expression)?
            }
            Op::Glu(op) => {
                let expression = output.glu(op);
                if let Some(up) = op.up {
                    self.of_two(op.gate, up, &expression)?
                } else {
                    let both = self.lowering.view(op.gate)?;
                    let half = |is_second| both.part([usize::from(is_second) * node.ne()[0], 0, 0, 0], node.ne());
                    let gate = output.element(half(op.swapped));
                    let up = output.element(half(!op.swapped));
                    format!("float a = {gate}; float b = {up}; x = {expression};")
                }
            }
            _ => return None,
        };
        self.output.statements += &format!("{{ {statements} }} ");
        self.value = Some(node);
        Some(())
    }
}

impl Lowering<'_> {
    /// The output of a chain of element-wise nodes. The first may use `value` and `gate`, which the kernel computes.
    pub(super) fn epilogue(&self, nodes: &[Tensor], value: Option<Tensor>, gate: Option<Tensor>) -> Option<Output> {
        let output = Output::plain(self.view(nodes.last().copied().or(value)?)?);
        let mut chain = Chain { lowering: self, output, value, gate };
        for &node in nodes {
            chain.append(node)?;
        }
        Some(chain.output)
    }

    /// Computes an epilogue that needs no kernel's value.
    pub(super) fn epilogue_only(&mut self, output: &Output) -> Option<()> {
        self.each_element(Call::new("rearrange.c").flag("EPILOGUE_ONLY"), output)
    }
}
