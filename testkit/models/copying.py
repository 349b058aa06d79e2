"""A GPT-2 whose weights are set so that it copies, as real models do and random ones do not."""

import torch

from .tiny import edit_tensors, save_model

WIDTH = 48
TOKEN, PLACE, PLACE_BEFORE, TOKEN_BEFORE, ANSWER = (
    slice(n * WIDTH, (n + 1) * WIDTH) for n in range(5)
)
SIZE = 5 * WIDTH


def save_copying_model(folder):
    """Layer 0 notes the token before each one. Layer 1 finds what followed the present token."""
    sizes = {"n_embd": SIZE, "n_head": 5, "n_inner": 8, "tie_word_embeddings": False}
    save_model(folder, "gpt2", dtype=torch.float32, **sizes)
    codes = torch.randn(264 + 513, WIDTH, generator=torch.Generator().manual_seed(0))
    tokens, places = torch.nn.functional.layer_norm(codes, [WIDTH]).split([264, 513])

    def wire(weights):
        for name, weight in weights.items():
            weight.fill_(1 if ".ln_" in name and name.endswith("weight") else 0)
        weights["transformer.wte.weight"][:, TOKEN] = tokens
        weights["transformer.wpe.weight"][:, PLACE] = places[1:]
        weights["transformer.wpe.weight"][:, PLACE_BEFORE] = places[:-1]
        weights["lm_head.weight"][:, ANSWER] = tokens / 4
        heads = [(PLACE_BEFORE, PLACE, TOKEN_BEFORE), (TOKEN, TOKEN_BEFORE, ANSWER)]
        for layer, (query, key, output) in enumerate(heads):
            attention = f"transformer.h.{layer}.attn"
            for start, source in zip((0, SIZE, 2 * SIZE), (query, key, TOKEN), strict=True):
                weights[f"{attention}.c_attn.weight"][source, start : start + WIDTH].fill_diagonal_(
                    1.5
                )
            weights[f"{attention}.c_proj.weight"][:WIDTH, output].fill_diagonal_(0.5)

    edit_tensors(folder / "model.safetensors", wire)
    return folder
