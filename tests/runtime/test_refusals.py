"""Models outside the tested families either match stock transformers or are refused by name."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

import kvcalib
from kvcalib.errors import CheckpointError, UnsupportedError
from testkit.models.families import (
    FAMILIES,
    Family,
    load_stock,
    recorded_layers,
    runner_logits,
    save_family,
    save_rows,
    stock_logits,
    stock_run,
)
from testkit.models.tiny import edit_json, edit_tensors, save_tokenizer
from tests.support.runs import WAIVED

pytestmark = pytest.mark.slow

UNLISTED = {
    "granite": {"attention_multiplier": 0.5, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "olmo2": {},
    "gpt_neox": {},
    "glm4": {},
    "qwen2_moe": FAMILIES["qwen3_moe"].settings | {"shared_expert_intermediate_size": 32},
    "falcon_h1": {
        "mamba_d_ssm": 64,
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 16,
    },
}

OWN_CODE = """
import os
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

from .gain import GAIN

Path(os.environ["IMPORT_MARK"]).touch()
eager_attention_forward = llama.eager_attention_forward


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnAttention(llama.LlamaAttention):
    def forward(self, hidden_states, position_embeddings, attention_mask, **kwargs):
        rows, tokens, _ = hidden_states.shape
        q, k, v = (
            projection(hidden_states).view(rows, tokens, -1, self.head_dim).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = llama.apply_rotary_pos_emb(q, k * GAIN, *position_embeddings)
        name = self.config._attn_implementation
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)
        # before attending
        out, _ = attend(self, q, k, v, attention_mask, scaling=self.scaling)
        return self.o_proj(out.reshape(rows, tokens, -1)), None


class OwnModel(llama.LlamaModel):
    def forward(self, input_ids, **kwargs):
        hidden = self.embed_tokens(input_ids)
        positions = torch.arange(input_ids.shape[1])[None]
        mask = llama.create_causal_mask(self.config, hidden, None, None)
        rope = self.rotary_emb(hidden, positions)
        for layer in self.layers:
            hidden = layer(hidden, attention_mask=mask, position_embeddings=rope)
            # between layers
        return llama.BaseModelOutputWithPast(self.norm(hidden))


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = OwnModel(config)
        for index, layer in enumerate(self.model.layers):
            layer.self_attn = OwnAttention(config, index)
        self.post_init()
"""
_EAGER = "eager_attention_forward = llama.eager_attention_forward"
_OWN_EAGER = """
def eager_attention_forward(module, q, k, v, mask, **options):
    return llama.eager_attention_forward(module, {}, **options)
"""
_PAIRED = """
        for layer in self.model.layers:
            layer.__class__ = PairedLayer


class PairedLayer(llama.LlamaDecoderLayer):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs), torch.ones(1)
"""
_BEFORE, _BETWEEN = "# before attending", "# between layers"
ODD_CODE = {
    "eager-scales-the-query": (_EAGER, _OWN_EAGER.format("q * 1.1, k, v, mask"), "differs by"),
    "eager-gives-nan": (_EAGER, _OWN_EAGER.format("q * torch.nan, k, v, mask"), "differs by"),
    "eager-hides-late-keys": (
        _EAGER,
        _OWN_EAGER.format("q, k, v, mask - 1e4 * (torch.arange(k.shape[2]) > 60)"),
        "differs by",
    ),
    "no-eager": (_EAGER, "", "no eager_attention_forward"),
    "biased-mask": (_BEFORE, "attention_mask = torch.ones(tokens) + attention_mask", "ALiBi"),
    "added-key": (_BEFORE, "k, v = k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1)", "one key for"),
    "two-calls": (_BEFORE, "attend(self, q, k, v, attention_mask, scaling=1.0)", "2 times"),
    "rescaled": (_BETWEEN, "hidden = hidden * 1.5", "between its decoder layers"),
    "rescaled-in-place": (_BETWEEN, "hidden *= 1.5", "between its decoder layers"),
    "looped": ("in self.layers:", "in [*self.layers] * 2:", "each once"),
    "embeddings-reach-the-head": (
        "self.norm(hidden)",
        "self.norm(hidden + self.embed_tokens(input_ids))",
        "between its decoder layers",
    ),
    "first-layer-reaches-the-head": (
        f"{_BETWEEN}\n        return llama.BaseModelOutputWithPast(self.norm(hidden))",
        "first = hidden if layer is self.layers[0] else first\n"
        "        return llama.BaseModelOutputWithPast(self.norm(hidden + first))",
        "between its decoder layers",
    ),
    "state-in-arguments": (
        _BETWEEN,
        "rope = tuple(x * hidden.mean() for x in rope)",
        "between its decoder layers",
    ),
}


@pytest.fixture
def calibrate(tmp_path):
    data = save_rows(tmp_path / "rows.jsonl")

    def run(source, **options):
        options |= {"data": data, "method": "amax", "device": "cpu"}
        return kvcalib.calibrate(source, tmp_path / "output", **WAIVED | options)

    return run


@pytest.fixture
def refusal(calibrate, tmp_path):
    """The error of a calibration that must fail and write nothing."""

    def run(source, kind, **options):
        with pytest.raises(kind) as raised:
            calibrate(source, **options)
        assert not (tmp_path / "output").exists()
        assert raised.value.fix
        return raised.value

    return run


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    return {name: save_family(root / name, FAMILIES[name]) for name in ("llama3", "mixtral")}


@pytest.fixture
def own_model(sound, tmp_path, monkeypatch):
    """Saves a Llama with a modelling file, which touches `imported` when it is run."""
    monkeypatch.setenv("IMPORT_MARK", str(tmp_path / "imported"))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def save(code=OWN_CODE, **settings):
        source = shutil.copytree(sound["llama3"], tmp_path / "source")
        (source / "modeling_own.py").write_text(code)
        (source / "gain.py").write_text("GAIN = 3.0\n")
        classes = {"AutoConfig": "OwnConfig", "AutoModelForCausalLM": "OwnForCausalLM"}
        own = {"model_type": "own", "architectures": ["OwnForCausalLM"]} | settings
        own["auto_map"] = {auto: f"modeling_own.{name}" for auto, name in classes.items()}
        edit_json(source / "config.json", lambda config: config.update(own))
        return source

    yield save
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def test_a_softmax_scale_for_each_layer_is_reproduced_though_vllm_refuses_it(calibrate, tmp_path):
    source = save_family(
        tmp_path / "source", Family("gpt2", {"scale_attn_by_inverse_layer_idx": True})
    )
    logits, _ = stock_run(load_stock(source))
    torch.testing.assert_close(runner_logits(source), logits, atol=5e-5, rtol=0)
    with pytest.raises(UnsupportedError, match="vLLM does not start"):
        calibrate(source)


@pytest.mark.parametrize("model_type", UNLISTED)
def test_an_unlisted_architecture_that_we_reproduce_works(model_type, calibrate, tmp_path):
    source = save_family(tmp_path / "source", Family(model_type, UNLISTED[model_type]))
    logits, amax = stock_run(load_stock(source))
    torch.testing.assert_close(runner_logits(source), logits, atol=5e-5, rtol=0)
    result = calibrate(source, samples=4, context=128)
    assert result.ok, result.findings
    assert result.quality is not None
    shutil.rmtree(result.output)
    recorded = recorded_layers(calibrate(source, no_verify=True).output)
    for layer in (0, 1):
        seen = {kind: recorded[layer][f"{kind}_amax"] for kind in "qkv"}
        assert seen == pytest.approx(amax[layer], rel=1e-4)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("bloom", {}, "attention interface"),
        ("mpt", {}, "attention interface"),
        ("falcon", {"alibi": True}, "ALiBi|attention interface"),
        ("llama", {"is_causal": False}, "not causal"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
    ],
)
def test_attention_that_we_cannot_reproduce_is_refused(
    model_type, settings, cause, refusal, tmp_path
):
    sizes = {
        "vocab_size": 264,
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = transformers.AutoConfig.for_model(model_type, **sizes, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    save_tokenizer(tmp_path / "source")
    with pytest.raises(UnsupportedError, match=cause):
        raise refusal(tmp_path / "source", UnsupportedError)


@pytest.mark.parametrize("fault", ODD_CODE)
def test_code_that_departs_from_our_reading_is_refused(fault, own_model, refusal):
    old, new, cause = ODD_CODE[fault]
    source = own_model(OWN_CODE.replace(old, new))
    assert cause in str(refusal(source, UnsupportedError, trust_remote_code=True))


def test_layers_may_return_tuples_but_not_pass_state_through_them(own_model, refusal):
    call = "hidden = layer(hidden, attention_mask=mask, position_embeddings=rope)"
    paired = OWN_CODE.replace(call, call.replace("hidden =", "hidden, state =", 1)) + _PAIRED
    source = own_model(paired)
    expected = stock_logits(load_stock(source, trust_remote_code=True))
    ours = runner_logits(source, trust_remote_code=True)
    torch.testing.assert_close(ours, expected, atol=5e-5, rtol=0)
    stateful = paired.replace(_BETWEEN, "rope = tuple(x * state.mean() for x in rope)")
    (source / "modeling_own.py").write_text(stateful)
    assert "between its" in str(refusal(source, UnsupportedError, trust_remote_code=True))


def test_a_failure_at_some_lengths_is_not_blamed_on_the_layers(sound, refusal, monkeypatch):
    forward = transformers.LlamaModel.forward

    def even_only(self, input_ids, **kwargs):
        if input_ids.shape[1] % 2:
            raise ValueError("an odd length")
        return forward(self, input_ids, **kwargs)

    monkeypatch.setattr(transformers.LlamaModel, "forward", even_only)
    assert "an odd length" in str(refusal(sound["llama3"], UnsupportedError))


def test_a_latent_that_is_not_plainly_expanded_is_refused(refusal, tmp_path, monkeypatch):
    source = save_family(tmp_path / "source", FAMILIES["deepseek_v3"])
    attend = transformers.AttentionInterface._global_mapping["kvcalib"]
    monkeypatch.setitem(
        transformers.AttentionInterface._global_mapping,
        "kvcalib",
        lambda module, q, k, v, *args, **kwargs: attend(module, q, k, v * 1.05, *args, **kwargs),
    )
    assert "expand its latent" in str(refusal(source, UnsupportedError))


_UP = "model.layers.1.mlp.up_proj.weight"
_EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w3.weight"


def _drop(*names):
    return lambda tensors: [tensors.pop(name) for name in names]


def _copy(old, new):
    return lambda tensors: tensors.update({new: tensors[old].clone()})


def _halve(name):
    return lambda tensors: tensors.update({name: tensors[name].chunk(2)[0].clone()})


BAD_WEIGHTS = {
    "missing": ("llama3", _drop(_UP), f"lacks the weight {_UP}"),
    "missing-head": ("llama3", _drop("lm_head.weight"), "lacks the weight lm_head.weight"),
    "missing-expert": ("mixtral", _drop(_EXPERT.format(3)), f"weight {_EXPERT.format(3)}"),
    "missing-half": ("mixtral", _drop(*map(_EXPERT.format, range(4))), "part of model.layers.1"),
    "unused": ("llama3", _copy(_UP, f"{_UP}_extra"), f"unused weight {_UP}_extra"),
    "unused-bias": ("llama3", _copy(_UP, _UP.replace("weight", "bias")), "up_proj.bias"),
    "twice": ("llama3", _copy(_UP, _UP.removeprefix("model.")), "unused weight"),
    "extra-expert": ("mixtral", _copy(*map(_EXPERT.format, (0, 4))), _EXPERT.format(4)),
    "misshapen": ("llama3", _halve(_UP), f"{_UP} is [64, 128], not [128, 128]"),
    "misshapen-head": ("llama3", _halve("lm_head.weight"), "lm_head.weight is [132, 128]"),
    "misshapen-expert": ("mixtral", _halve(_EXPERT.format(2)), f"{_EXPERT.format(2)} is [16, 128]"),
}


@pytest.mark.parametrize("fault", BAD_WEIGHTS)
def test_weights_that_do_not_match_the_model_are_refused(fault, sound, refusal, tmp_path):
    """Even those that calibration alone would never read."""
    family, change, cause = BAD_WEIGHTS[fault]
    source = shutil.copytree(sound[family], tmp_path / "source")
    edit_tensors(source / "model.safetensors", change)
    assert cause in str(refusal(source, CheckpointError, no_verify=True))


@pytest.mark.parametrize("model_type", ["own", "llama"])
def test_remote_code_is_not_imported_without_the_flag(model_type, own_model, refusal):
    source = own_model(model_type=model_type)
    assert "--trust-remote-code" in refusal(source, UnsupportedError).fix
    assert not Path(os.environ["IMPORT_MARK"]).exists()


def test_a_library_class_needs_no_flag_though_code_comes_with_it(own_model, tmp_path):
    source = own_model(model_type="llama", architectures=["LlamaForCausalLM"])
    (tmp_path / "text.jsonl").write_text('{"text": "Text, so that the tokenizer loads."}')
    options = {"data": tmp_path / "text.jsonl", "device": "cpu", "no_verify": True}
    assert kvcalib.calibrate(source, tmp_path / "output", **options).ok
    assert not Path(os.environ["IMPORT_MARK"]).exists()


def test_remote_code_runs_with_the_flag_and_reaches_the_output(own_model, sound, calibrate):
    source = own_model()
    result = calibrate(source, trust_remote_code=True, context=70)
    assert Path(os.environ["IMPORT_MARK"]).exists()
    assert result.ok, result.findings
    assert result.quality is not None
    for file in ("modeling_own.py", "gain.py"):
        assert (result.output / file).read_bytes() == (source / file).read_bytes()
    _, plain = stock_run(load_stock(sound["llama3"]))
    assert recorded_layers(result.output)[0]["k_amax"] == pytest.approx(3 * plain[0]["k"], rel=1e-4)
    expected = stock_logits(load_stock(source, trust_remote_code=True))
    ours = runner_logits(result.output, trust_remote_code=True)
    torch.testing.assert_close(ours, expected, atol=5e-5, rtol=0)


def test_a_model_that_runs_its_vision_weights_on_text_is_refused(refusal, tmp_path, monkeypatch):
    source = save_family(tmp_path / "source", FAMILIES["gemma3_multimodal"])
    forward = transformers.Gemma3Model.forward

    def with_projector(self, *args, **kwargs):
        self.multi_modal_projector(torch.ones(1))
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(transformers.Gemma3Model, "forward", with_projector)
    assert "outside its text decoder" in str(refusal(source, UnsupportedError))
