"""The fused elementwise steps, which only a GPU takes."""

import pytest
import torch
import transformers

from benchmarks.paged import relative_error
from tests.support.models import save_model

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("model_type", "overrides", "replaced"),
    [
        ("llama", {}, 6),
        ("qwen3", {"head_dim": 80}, 10),
        ("llama", {"hidden_act": "gelu"}, 4),
        ("gemma2", {}, 0),
    ],
)
def test_same_logits_and_nothing_left_behind(tmp_path, model_type, overrides, replaced):
    from kvcalib.runtime.fused import fused_steps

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
