"""Writes a seeded model of two small layers, whose vocabulary is the 256 bytes."""

import random
import struct
from pathlib import Path

N_EMBD = 64
N_LAYER = 2
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
U32, I32, F32, STRING, ARRAY = 4, 5, 6, 8, 9


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()


def typed(value: object) -> tuple[int, bytes]:
    if isinstance(value, str):
        return STRING, text(value)
    if isinstance(value, list):
        kind = STRING if isinstance(value[0], str) else I32
        return ARRAY, struct.pack("<IQ", kind, len(value)) + b"".join(typed(element)[1] for element in value)
    return (F32, struct.pack("<f", value)) if isinstance(value, float) else (U32, struct.pack("<I", value))


def write(path: Path) -> Path:
    metadata = {
        "general.architecture": "llama",
        "llama.context_length": 4096,
        "llama.embedding_length": N_EMBD,
        "llama.feed_forward_length": N_EMBD,
        "llama.block_count": N_LAYER,
        "llama.attention.head_count": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256,
    }
    rows = {"token_embd": len(TOKENS), "output": len(TOKENS), "output_norm": 1}
    for layer in range(N_LAYER):
        matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
        rows |= {f"blk.{layer}.{name}": N_EMBD for name in matrices}
        rows |= {f"blk.{layer}.{name}": 1 for name in ["attn_norm", "ffn_norm"]}

    header = b"GGUF" + struct.pack("<IQQ", 3, len(rows), len(metadata))
    for key, value in metadata.items():
        kind, encoded = typed(value)
        header += text(key) + struct.pack("<I", kind) + encoded
    data = b""
    generator = random.Random(1)
    for name, count in rows.items():
        header += text(f"{name}.weight") + struct.pack("<IQQIQ", 2, N_EMBD, count, 0, len(data))
        for row in range(count):
            # Only lower-case letters are likely, so that answers are text.
            silent = name == "output" and not ord("a") <= row - 3 <= ord("z")
            spread = 0 if silent else 2 if name == "output" else 0.2
            data += struct.pack(
                f"<{N_EMBD}f", *((count == 1) + generator.uniform(-spread, spread) for _ in range(N_EMBD))
            )
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path
