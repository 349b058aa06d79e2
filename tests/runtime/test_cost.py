"""A token's cost counts only the experts that it is routed to."""

import pytest
import torch
import transformers
from torch import nn

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.runtime.compute import Compute
from kvcalib.runtime.runner import Runner, TokenCost, count_weights
from testkit.models.tiny import save_model

# The model types whose default config is a published model, and its makers' "active parameters".
PUBLISHED = {"mixtral": 12.9e9, "deepseek_v3": 37e9, "llama4_text": 17e9, "qwen2_moe": 2.7e9}


@pytest.mark.parametrize("model_type", PUBLISHED)
def test_the_weights_are_the_published_active_parameters(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    layers = model.model.layers
    outer = count_weights(model) - count_weights(layers)
    active = outer + sum(TokenCost.of(layer, config).weights for layer in layers)
    assert active == pytest.approx(PUBLISHED[model_type], rel=0.02)


@pytest.mark.parametrize(
    ("settings", "cost"),
    [
        ({"num_experts_per_tok": 2}, TokenCost(300, 2)),
        ({"top_k_experts": 1}, TokenCost(200, 1)),
        ({}, TokenCost(900, 0)),
        ({"num_experts_per_tok": [2, 4]}, TokenCost(900, 0)),
        ({"num_experts_per_tok": 9}, TokenCost(900, 0)),
    ],
)
def test_a_list_of_experts_counts_whole_unless_its_routing_is_known(settings, cost):
    shared, *routed = (nn.Linear(10, 10, bias=False) for _ in range(9))
    layer = nn.ModuleDict({"shared_experts": shared, "experts": nn.ModuleList(routed)})
    assert TokenCost.of(layer, transformers.PreTrainedConfig(**settings)) == cost


def test_idle_experts_do_not_shrink_the_batches(tmp_path):
    def bytes_per_token(experts, chosen):
        folder = tmp_path / f"{chosen}-of-{experts}"
        save_model(folder, "mixtral", num_local_experts=experts, num_experts_per_tok=chosen)
        cpu = Compute(torch.device("cpu"), torch.float32)
        return Runner(open_checkpoint(folder), cpu, False).bytes_per_token

    assert bytes_per_token(32, 2) == pytest.approx(bytes_per_token(4, 2), rel=0.03)
    assert bytes_per_token(32, 8) > 2 * bytes_per_token(32, 2)
