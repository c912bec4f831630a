//! The table of operators.

use std::fmt;

use ggml_abi::{Layout, Tensor, ggml_op};

use crate::*;

macro_rules! operators {
    ($($op:ident => $variant:ident($operator:ident $(<$operand:ident>)?),)+) => {
        /// An operator with its operands. Custom operators, which hold a function pointer, have no variant.
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Op<T> {
            $($variant($operator $(<$operand>)?),)+
        }

        impl<T: Operand> Op<T> {
            #[inline]
            pub fn kind(&self) -> ggml_op {
                match self {
                    $(Self::$variant(_) => ggml_op::$op,)+
                }
            }

            fn operands(&self) -> &dyn fmt::Debug {
                match self {
                    $(Self::$variant(operator) => operator,)+
                }
            }
        }

        impl<T: Operand> Operator for Op<T> {
            fn infer(&self) -> Result<Layout> {
                match self {
                    $(Self::$variant(operator) => operator.infer(),)+
                }
            }

            fn check_bounds(&self) -> Result<()> {
                match self {
                    $(Self::$variant(operator) => operator.check_bounds(),)+
                }
            }
        }

        impl Op<Tensor> {
            pub fn decode(node: Tensor) -> Result<Self> {
                match node.op() {
                    $(ggml_op::$op => $operator::decode(node).map(Self::$variant),)+
                    _ => Err(ShapeError("an operator that is built in")),
                }
            }

            /// Makes `node` the result of this operator.
            pub fn encode(&self, node: Tensor) {
                node.set_op(self.kind());
                match self {
                    $(Self::$variant(operator) => operator.encode(node),)+
                }
            }
        }
    };
}

operators! {
    DUP => Dup(Map<T>),
    SQR => Sqr(Map<T>),
    SQRT => Sqrt(Map<T>),
    LOG => Log(Map<T>),
    SIN => Sin(Map<T>),
    COS => Cos(Map<T>),
    UNARY => Unary(Unary<T>),
    ADD => Add(Add<T>),
    SUB => Sub(Binary<T>),
    MUL => Mul(Binary<T>),
    DIV => Div(Binary<T>),
    ADD_ID => AddId(AddId<T>),
    SCALE => Scale(Scale<T>),
    CLAMP => Clamp(Clamp<T>),
    FILL => Fill(Fill<T>),
    LEAKY_RELU => LeakyRelu(LeakyRelu<T>),
    GLU => Glu(Glu<T>),
    ARANGE => Arange(Arange),

    SUM => Sum(Sum<T>),
    SUM_ROWS => SumRows(SumRows<T>),
    MEAN => Mean(Mean<T>),
    CUMSUM => Cumsum(Cumsum<T>),
    COUNT_EQUAL => CountEqual(CountEqual<T>),
    NORM => Norm(Norm<T>),
    RMS_NORM => RmsNorm(Norm<T>),
    L2_NORM => L2Norm(Norm<T>),
    GROUP_NORM => GroupNorm(GroupNorm<T>),
    ARGMAX => Argmax(Argmax<T>),
    ARGSORT => Argsort(Argsort<T>),
    TOP_K => TopK(TopK<T>),

    RESHAPE => Reshape(Reshape<T>),
    VIEW => View(View<T>),
    PERMUTE => Permute(Permute<T>),
    TRANSPOSE => Transpose(Transpose<T>),
    SLEEP => Sleep(Sleep<T>),

    CONT => Cont(Cont<T>),
    CPY => Cpy(Cpy<T>),
    ACC => Acc(Acc<T>),
    SET => Set(Set<T>),
    REPEAT => Repeat(Repeat<T>),
    CONCAT => Concat(Concat<T>),
    PAD => Pad(Pad<T>),
    PAD_REFLECT_1D => PadReflect1d(PadReflect1d<T>),
    ROLL => Roll(Roll<T>),

    GET_ROWS => GetRows(GetRows<T>),
    SET_ROWS => SetRows(SetRows<T>),

    MUL_MAT => MulMat(MulMat<T>),
    MUL_MAT_ID => MulMatId(MulMatId<T>),
    OUT_PROD => OutProd(OutProd<T>),
    DIAG => Diag(Diag<T>),
    TRI => Tri(Tri<T>),
    SOLVE_TRI => SolveTri(SolveTri<T>),

    ROPE => Rope(Rope<T>),
    ROPE_BACK => RopeBack(Rope<T>),
    SOFT_MAX => SoftMax(SoftMax<T>),
    FLASH_ATTN_EXT => FlashAttnExt(FlashAttnExt<T>),
    LIGHTNING_INDEXER => LightningIndexer(LightningIndexer<T>),
    TOP_K_MASK => TopKMask(TopKMask<T>),

    SSM_CONV => SsmConv(SsmConv<T>),
    SSM_SCAN => SsmScan(SsmScan<T>),
    RWKV_WKV6 => RwkvWkv6(RwkvWkv6<T>),
    RWKV_WKV7 => RwkvWkv7(RwkvWkv7<T>),
    GATED_LINEAR_ATTN => GatedLinearAttn(GatedLinearAttn<T>),
    GATED_DELTA_NET => GatedDeltaNet(GatedDeltaNet<T>),

    DSV4_HC_COMB => Dsv4HcComb(Dsv4HcComb<T>),
    DSV4_HC_PRE => Dsv4HcPre(Dsv4HcPre<T>),
    DSV4_HC_POST => Dsv4HcPost(Dsv4HcPost<T>),

    IM2COL => Im2col(Im2col<T>),
    IM2COL_3D => Im2col3d(Im2col3d<T>),
    COL2IM_1D => Col2im1d(Col2im1d<T>),
    CONV_2D => Conv2d(Conv2d<T>),
    CONV_2D_DW => Conv2dDw(Conv2dDw<T>),
    CONV_3D => Conv3d(Conv3d<T>),
    CONV_TRANSPOSE_1D => ConvTranspose1d(ConvTranspose1d<T>),
    CONV_TRANSPOSE_2D => ConvTranspose2d(ConvTranspose2d<T>),

    POOL_1D => Pool1d(Pool1d<T>),
    POOL_2D => Pool2d(Pool2d<T>),
    UPSCALE => Upscale(Upscale<T>),
    TIMESTEP_EMBEDDING => TimestepEmbedding(TimestepEmbedding<T>),
    WIN_PART => WinPart(WinPart<T>),
    WIN_UNPART => WinUnpart(WinUnpart<T>),
    GET_REL_POS => GetRelPos(GetRelPos<T>),
    ADD_REL_POS => AddRelPos(AddRelPos<T>),

    CROSS_ENTROPY_LOSS => CrossEntropyLoss(CrossEntropyLoss<T>),
    CROSS_ENTROPY_LOSS_BACK => CrossEntropyLossBack(CrossEntropyLossBack<T>),
    SILU_BACK => SiluBack(ActivationBack<T>),
    SIGMOID_BACK => SigmoidBack(ActivationBack<T>),
    RMS_NORM_BACK => RmsNormBack(RmsNormBack<T>),
    SOFT_MAX_BACK => SoftMaxBack(SoftMaxBack<T>),
    REPEAT_BACK => RepeatBack(RepeatBack<T>),
    GET_ROWS_BACK => GetRowsBack(GetRowsBack<T>),
    IM2COL_BACK => Im2colBack(Im2colBack<T>),
    POOL_2D_BACK => Pool2dBack(Pool2dBack<T>),
    OPT_STEP_ADAMW => OptStepAdamw(OptStepAdamw<T>),
    OPT_STEP_SGD => OptStepSgd(OptStepSgd<T>),
}

impl<T: Operand> Op<T> {
    /// The layout of the result, if the operator can be both built and computed.
    pub fn validate(&self) -> std::result::Result<Layout, InvalidOp> {
        let layout = self.infer().map_err(|error| self.explain(error))?;
        self.check_bounds().map_err(|error| self.explain(error))?;
        Ok(layout)
    }

    #[cold]
    pub fn explain(&self, error: ShapeError) -> InvalidOp {
        let name = self.kind().c_name().to_string_lossy().to_lowercase();
        InvalidOp(format!("{name} {error}, and has {:?}", self.operands()))
    }
}

/// A [`ShapeError`] in words, with the operator's name and its operands.
#[derive(Debug)]
pub struct InvalidOp(String);

impl fmt::Display for InvalidOp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for InvalidOp {}
