//! What a node of a graph computes.

/// The operator that computes a tensor from its sources. `NONE` marks a weight or an input.
/// cbindgen:prefix-with-name
/// cbindgen:enum-trailing-values=[COUNT]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_op {
    NONE,
    DUP,
    ADD,
    ADD_ID,
    ACC,
    SUB,
    MUL,
    DIV,
    SQR,
    SQRT,
    LOG,
    SIN,
    COS,
    SUM,
    SUM_ROWS,
    CUMSUM,
    MEAN,
    ARGMAX,
    COUNT_EQUAL,
    REPEAT,
    REPEAT_BACK,
    CONCAT,
    SILU_BACK,
    NORM,
    RMS_NORM,
    RMS_NORM_BACK,
    GROUP_NORM,
    L2_NORM,
    MUL_MAT,
    MUL_MAT_ID,
    OUT_PROD,
    SCALE,
    SET,
    CPY,
    CONT,
    RESHAPE,
    VIEW,
    PERMUTE,
    TRANSPOSE,
    GET_ROWS,
    GET_ROWS_BACK,
    SET_ROWS,
    DIAG,
    SOFT_MAX,
    SOFT_MAX_BACK,
    ROPE,
    ROPE_BACK,
    CLAMP,
    CONV_TRANSPOSE_1D,
    IM2COL,
    IM2COL_BACK,
    IM2COL_3D,
    COL2IM_1D,
    CONV_2D,
    CONV_3D,
    CONV_2D_DW,
    CONV_TRANSPOSE_2D,
    POOL_1D,
    POOL_2D,
    POOL_2D_BACK,
    UPSCALE,
    PAD,
    PAD_REFLECT_1D,
    ROLL,
    ARANGE,
    TIMESTEP_EMBEDDING,
    ARGSORT,
    TOP_K,
    LEAKY_RELU,
    TRI,
    FILL,
    FLASH_ATTN_EXT,
    FLASH_ATTN_BACK,
    SSM_CONV,
    SSM_SCAN,
    WIN_PART,
    WIN_UNPART,
    GET_REL_POS,
    ADD_REL_POS,
    RWKV_WKV6,
    GATED_LINEAR_ATTN,
    RWKV_WKV7,
    SOLVE_TRI,
    GATED_DELTA_NET,
    LIGHTNING_INDEXER,
    DSV4_HC_COMB,
    DSV4_HC_PRE,
    DSV4_HC_POST,
    TOP_K_MASK,
    UNARY,
    MAP_CUSTOM1,
    MAP_CUSTOM2,
    MAP_CUSTOM3,
    CUSTOM,
    CROSS_ENTROPY_LOSS,
    CROSS_ENTROPY_LOSS_BACK,
    OPT_STEP_ADAMW,
    OPT_STEP_SGD,
    GLU,
    SLEEP,
    SIGMOID_BACK,
}

crate::named_enumeration!(ggml_op:
    NONE DUP ADD ADD_ID ACC SUB MUL DIV SQR SQRT LOG SIN COS SUM SUM_ROWS CUMSUM MEAN ARGMAX COUNT_EQUAL REPEAT
    REPEAT_BACK CONCAT SILU_BACK NORM RMS_NORM RMS_NORM_BACK GROUP_NORM L2_NORM MUL_MAT MUL_MAT_ID OUT_PROD SCALE
    SET CPY CONT RESHAPE VIEW PERMUTE TRANSPOSE GET_ROWS GET_ROWS_BACK SET_ROWS DIAG SOFT_MAX SOFT_MAX_BACK ROPE
    ROPE_BACK CLAMP CONV_TRANSPOSE_1D IM2COL IM2COL_BACK IM2COL_3D COL2IM_1D CONV_2D CONV_3D CONV_2D_DW
    CONV_TRANSPOSE_2D POOL_1D POOL_2D POOL_2D_BACK UPSCALE PAD PAD_REFLECT_1D ROLL ARANGE TIMESTEP_EMBEDDING ARGSORT
    TOP_K LEAKY_RELU TRI FILL FLASH_ATTN_EXT FLASH_ATTN_BACK SSM_CONV SSM_SCAN WIN_PART WIN_UNPART GET_REL_POS
    ADD_REL_POS RWKV_WKV6 GATED_LINEAR_ATTN RWKV_WKV7 SOLVE_TRI GATED_DELTA_NET LIGHTNING_INDEXER DSV4_HC_COMB
    DSV4_HC_PRE DSV4_HC_POST TOP_K_MASK UNARY MAP_CUSTOM1 MAP_CUSTOM2 MAP_CUSTOM3 CUSTOM CROSS_ENTROPY_LOSS
    CROSS_ENTROPY_LOSS_BACK OPT_STEP_ADAMW OPT_STEP_SGD GLU SLEEP SIGMOID_BACK);

impl ggml_op {
    /// Whether the operator is `NONE` or a view, so that a backend has nothing to do for it.
    #[inline]
    pub const fn is_empty(self) -> bool {
        matches!(self, Self::NONE) || self.is_view()
    }

    /// Whether the operator gives another shape or order to its source's memory.
    #[inline]
    pub const fn is_view(self) -> bool {
        matches!(self, Self::RESHAPE | Self::VIEW | Self::PERMUTE | Self::TRANSPOSE)
    }
}

/// The function that `GGML_OP_UNARY` applies to each element.
/// cbindgen:prefix-with-name
/// cbindgen:enum-trailing-values=[COUNT]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_unary_op {
    ABS,
    SGN,
    NEG,
    STEP,
    TANH,
    ELU,
    RELU,
    SIGMOID,
    GELU,
    GELU_QUICK,
    SILU,
    HARDSWISH,
    HARDSIGMOID,
    EXP,
    EXPM1,
    SOFTPLUS,
    GELU_ERF,
    XIELU,
    FLOOR,
    CEIL,
    ROUND,
    TRUNC,
}

crate::named_enumeration!(ggml_unary_op:
    ABS SGN NEG STEP TANH ELU RELU SIGMOID GELU GELU_QUICK SILU HARDSWISH HARDSIGMOID EXP EXPM1 SOFTPLUS GELU_ERF
    XIELU FLOOR CEIL ROUND TRUNC);

/// The activation of a gated linear unit, `GGML_OP_GLU`.
/// cbindgen:prefix-with-name
/// cbindgen:enum-trailing-values=[COUNT]
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ggml_glu_op {
    REGLU,
    GEGLU,
    SWIGLU,
    SWIGLU_OAI,
    GEGLU_ERF,
    GEGLU_QUICK,
    SWIGLU_CLAMP,
}

crate::named_enumeration!(ggml_glu_op: REGLU GEGLU SWIGLU SWIGLU_OAI GEGLU_ERF GEGLU_QUICK SWIGLU_CLAMP);
