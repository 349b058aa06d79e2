"""The names that checkpoints give to attention's projections and norms."""

# One matrix for Q, K and V, by how it orders its rows: all of Q and then K and V, or head by head.
QKV = "qkv_proj"
FUSED_IN_TURN = (QKV, "c_attn")
FUSED_BY_HEAD = ("query_key_value",)
FUSED_QKV = (*FUSED_IN_TURN, *FUSED_BY_HEAD, "Wqkv")
# GPT-2's Conv1D keeps its weight as [in, out].
TRANSPOSED = ("c_attn", "c_proj")

Q, K, V = "q_proj", "k_proj", "v_proj"
OUTPUT = ("o_proj", "c_proj", "dense", "out_proj")
QK_NORMS = (("q_norm", "k_norm"), ("q_layernorm", "k_layernorm"))

# MLA caches the output of the first, and expands it to K and V with the second.
LATENT_DOWN, LATENT_UP = "kv_a_proj_with_mqa", "kv_b_proj"

# Those that hold Q's or K's channels.
HOLD_QK = (Q, K, *FUSED_QKV)
# Those that --align and --fit may edit.
EDITED = (*HOLD_QK, *sum(QK_NORMS, ()))

# Projections that vLLM runs as one matrix (each model's packed_modules_mapping).
PACKED = {
    **dict.fromkeys((Q, K, V), QKV),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", LATENT_DOWN), "fused_qkv_a_proj"),
}

GATE, UP, GATE_UP, DOWN = "gate_proj", "up_proj", "gate_up_proj", "down_proj"
# Every Linear of a Llama-style decoder layer, fused or not.
LLAMA_LINEARS = (Q, K, V, "qkv_proj", "o_proj", GATE, UP, GATE_UP, DOWN)
