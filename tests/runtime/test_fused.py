"""The fused steps of a layer, which only a GPU takes."""

import pytest
import torch
import transformers

from kvcalib.attention.call import Variant
from kvcalib.runtime.attention import Attention, real_tokens
from testkit.models.tiny import save_model
from testkit.paged import relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("model_type", "overrides", "replaced"),
    [
        ("llama", {}, 6),
        ("qwen3", {"head_dim": 80}, 10),
        ("llama", {"hidden_act": "gelu"}, 4),
        ("gemma2", {}, 8),
        ("gemma3_text", {"hidden_size": 136}, 12),
    ],
)
def test_same_logits_and_nothing_left_behind(
    tmp_path, model_type, overrides, replaced, monkeypatch
):
    from kvcalib.runtime.fused import fused_steps

    monkeypatch.setattr("kvcalib.runtime.fused._MLP_TOKENS", 50)  # so that a row goes in pieces
    folder = save_model(tmp_path, model_type, **overrides)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, exact = (load(folder, dtype=dtype).cuda() for dtype in (torch.bfloat16, torch.float32))
    source = __import__(type(model).__module__, fromlist=["*"])
    rope, ids = source.apply_rotary_pos_emb, torch.randint(256, (3, 77), device="cuda")
    with torch.no_grad():
        with fused_steps(model.model.layers):
            assert sum("forward" in vars(module) for module in model.modules()) == replaced
            assert source.apply_rotary_pos_emb is not rope
            fused = model(ids).logits
        stock, truth = model(ids).logits, exact(ids).logits
    assert relative_error(fused, truth) < 1.1 * relative_error(stock, truth)
    assert source.apply_rotary_pos_emb is rope
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("tokens", "depth", "width", "dtype"),
    [
        (2048, 4096, 14336, torch.bfloat16),
        (1111, 584, 1544, torch.bfloat16),
        (1500, 40, 72, torch.float16),
    ],
)
def test_the_gated_product_is_that_of_its_steps_wherever_its_weights_lie(
    tokens, depth, width, dtype
):
    from kvcalib.runtime.gated_product import fits, gated_product

    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    torch.manual_seed(0)
    x = torch.randn(2, tokens, depth, device="cuda", dtype=dtype)
    weights = [torch.randn(width, depth, device="cuda", dtype=dtype) / depth**0.5 for _ in range(2)]
    for gate, up in (weights, weights[::-1]):
        expected = torch.nn.functional.silu(x.float() @ gate.float().T) * (x.float() @ up.float().T)
        assert fits(x, gate, up) and relative_error(gated_product(x, gate, up), expected) < 0.004
    assert not fits(x, gate, gate) and not fits(x[:, :9], gate, up)


def test_an_mlp_whose_inputs_are_rounded_keeps_its_own_products():
    from kvcalib.runtime.fused import fused_steps

    config = transformers.LlamaConfig(hidden_size=128, intermediate_size=256)
    mlp = transformers.models.llama.modeling_llama.LlamaMLP(config).cuda().bfloat16()
    x = torch.randn(1, 2048, 128, device="cuda", dtype=torch.bfloat16)
    with torch.no_grad():
        stock = mlp(x)
        with fused_steps(mlp):
            assert relative_error(mlp(x), stock) < 0.01
            mlp.up_proj.register_forward_pre_hook(lambda _, args: args[0] * 0)
            assert not mlp(x).any()


@pytest.mark.parametrize(
    ("k", "v", "tokens", "dtype", "variant"),
    [
        (128, 128, 700, torch.bfloat16, {"window": 200}),
        (128, 128, 700, torch.float16, {"chunk": 96}),
        (256, 256, 300, torch.bfloat16, {"softcap": 1.5}),
        (64, 64, 1, torch.bfloat16, {"sinks": True}),
        (192, 128, 300, torch.bfloat16, {"window": 128, "sinks": True}),
        (128, 128, 16400, torch.bfloat16, {}),
        (128, 128, 2048, torch.bfloat16, {}),
        (64, 64, 1024, torch.float16, {}),
        (256, 256, 1024, torch.bfloat16, {}),
        (192, 128, 1024, torch.bfloat16, {}),
    ],
)
def test_unquantised_attention_is_fused_and_exact(k, v, tokens, dtype, variant, monkeypatch):
    torch.manual_seed(0)
    shapes = [(2, heads, tokens, width) for heads, width in ((6, k), (2, k), (2, v))]
    tensors = (torch.randn(shape, device="cuda", dtype=dtype).transpose(1, 2) for shape in shapes)
    if "sinks" in variant:
        variant = variant | {"sinks": torch.linspace(-2, 6, 6, device="cuda")}
    lengths = (tokens, tokens - tokens // 10)
    attention = Attention(0, lengths, *tensors, Variant(k**-0.5, **variant))
    expected = real_tokens(attention.exact(), lengths)
    monkeypatch.delattr(Attention, "exact")
    assert relative_error(real_tokens(attention.unquantised(), lengths), expected) < 0.004
