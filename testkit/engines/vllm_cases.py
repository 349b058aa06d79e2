"""The checkpoints of the differential test: family x format x name x fault x launch."""

import math
import random
import shutil
from dataclasses import dataclass

import torch

from testkit.engines import config_edits
from testkit.models import checkpoints as ck
from testkit.models.tiny import edit_json

MULTIMODAL = tuple(name for name, family in ck.FAMILIES.items() if family.vision)
TEXT = tuple(name for name in ck.FAMILIES if name not in MULTIMODAL)
PER_HEAD_FAMILIES = ("llama", "qwen3", "mistral", "gemma2", "gpt_oss", "llama4", "qwen3_next")
OTHER_STEMS = {
    "gpt2": "h.{}.attn",
    "gemma3_mm": "model.language_model.layers.{}.self_attn",
    "qwen2_5_vl": "model.language_model.layers.{}.self_attn",
    "llama4_mm": "model.layers.{}.self_attn",
}
BAD_VALUES = {"zero": 0.0, "negative": -0.5, "nan": math.nan, "inf": math.inf, "tiny": 1e-9}
VALUE_FAULTS = tuple(f"{kinds}={bad}" for kinds in ("k", "v", "kv", "q") for bad in BAD_VALUES)
LOSSES = ("no-k", "no-v", "no-kv", "no-q", "no-scales", "unlisted", "consolidated")
EXTRAS = (
    *("stray-layer", "stray-module", "stray-prefix", "q-on-projection", "zero-point"),
    *("prob", "prob-on-child", "alias", "alias-unequal", "duplicate-first", "duplicate-last"),
)
SHAPES = ("scalar", "matrix", "bfloat16", "long", "no-index")
HEAD_FAULTS = ("none", "long", "short", "one", "one-kv", "q-by-kv-head", "q=zero", "no-q", "no-v")
CONFIG_FAULTS = {
    "groups-null": {"config_groups": None},
    "ignore-null": {"ignore": None},
    "ignore-attention": {"ignore": ["re:.*self_attn"]},
    "asymmetric": {"kv_cache_scheme": ck.SCHEME | {"symmetric": False}},
    "int8": {"kv_cache_scheme": ck.SCHEME | {"type": "int"}},
    "by-channel": {"kv_cache_scheme": ck.SCHEME | {"strategy": "channel"}},
    "weightless-group": {"config_groups": {"g": {"targets": ["Linear"], "weights": None}}},
    "unknown-method": {"quant_method": "bitsandbytes"},
    "underscore": {"quant_method": "compressed_tensors"},
}
PACKING_FAULTS = {
    "desc-act": {"desc_act": True},
    "desc-act-by-channel": {"desc_act": True, "group_size": -1},
    "desc-act-by-rule": {"dynamic": {"-:.*": {}, "+:none": {"desc_act": True}}},
    "zero-points": {"sym": False},
    "3-bit": {"bits": 3},
    "8-bit": {"bits": 8},
}
PLACES = ("compression-config", "no-groups", "float16", "float32")


@dataclass(frozen=True)
class Case:
    family: str = "llama"
    form: str = "ct"
    name: str = "module"
    fault: str = "none"
    flag: str = "fp8"
    tp: int = 1

    def __str__(self):
        return "_".join(map(str, vars(self).values()))


def all_cases():
    """Each axis in full against the usual values of the others, then random combinations."""
    forms = list(ck.formats())
    faults = (*VALUE_FAULTS, *LOSSES, *EXTRAS, *SHAPES)
    cases = [Case(form=form, flag=flag) for form in forms for flag in ("auto", "fp8", "fp8_e5m2")]
    cases += [Case(form=form, fault=fault) for form in ("ct", "fp8") for fault in faults]
    cases += [Case(fault=fault, flag="auto") for fault in (*CONFIG_FAULTS, *PLACES)]
    cases += [Case(form="modelopt", fault=fault, flag="auto") for fault in PLACES]
    cases += [Case(form="ct-head", fault="no-groups")]
    cases += [Case(form=form, fault=f) for form in ("awq", "gptq") for f in PACKING_FAULTS]
    for family in ck.FAMILIES:
        own = "child" if family == "gpt2" else "module"
        cases += [Case(family, form, name) for form in ("ct", "fp8") for name in ck.NAMES]
        cases += [Case(family, form, own, flag="auto") for form in ("ct", "modelopt", "quark")]
        cases += [Case(family, form, own) for form in ("none", "mixed-flat-key", "quark-excluded")]
        cases += [Case(family, form, own, f) for form in ("ct", "modelopt") for f in EXTRAS[:7]]
    cases += [Case(family, name="child", fault="other-stem") for family in OTHER_STEMS]
    cases += [Case(family, fault="vision") for family in MULTIMODAL]
    cases += [Case("gemma3_mm", form, fault="in-text", flag="auto") for form in ("ct", "modelopt")]
    cases += [Case("gemma3_mm", fault="flat-tower")]
    cases += [Case("qwen3_next", fault=fault) for fault in ("draft", "on-linear-attention")]
    cases += [Case("deepseek_v3", fault="draft")]
    cases += [Case(family, fault="own-scales") for family in ("gemma3n", "gemma4")]
    cases += [Case(form="ct-head", fault=f, tp=tp) for f in HEAD_FAULTS for tp in (1, 2, 4)]
    cases += [Case(family, "ct-head", tp=tp) for family in PER_HEAD_FAMILIES for tp in (1, 2)]
    cases += [Case("gpt2", "ct-head", "child", f, tp=tp) for f in HEAD_FAULTS for tp in (1, 2)]
    cases += [Case(form=form, tp=tp) for form in ("ct", "fp8", "modelopt") for tp in (2, 4)]
    cases += [Case(fault=fault) for fault in config_edits.SCHEMES]
    cases += [Case("llama4", fault=fault) for fault in config_edits.TARGETS]
    for family in ck.FAMILIES:
        faults_of_kind = ("placeholder", "empty-target", *config_edits.ACTIVATIONS)
        own = "child" if family == "gpt2" else "module"
        cases += [Case(family, name=own, fault=fault) for fault in faults_of_kind]
    cases += [Case("gpt2", name="child", fault=key) for key in config_edits.GPT2_KEYS]
    cases += [Case("gemma3n", fault="uncorrected-altup")]
    chance = random.Random(0)
    for _ in range(120):
        family, name = chance.choice(TEXT), chance.choice(list(ck.NAMES))
        form = chance.choice(("ct", "ct-schemeless", "fp8", "modelopt", "modelopt-side", "quark"))
        flag = chance.choice(("auto", "fp8", "fp8_e4m3", "bfloat16"))
        cases.append(Case(family, form, name, chance.choice(faults), flag))
    cases += [Case(family, "modelopt", "projection", "affine") for family in PER_HEAD_FAMILIES]
    return list(dict.fromkeys(cases))


def build(case, folder):
    """Write the checkpoint. Returns the sound scales that it started from, by canonical name."""
    per_head = case.form == "ct-head"
    scales = ck.sound_scales(case.family, case.name, per_head)
    _break_tensors(case, scales)
    ck.make_checkpoint(folder, case.family, case.form, scales)
    _break_files(case, folder, scales)
    return ck.sound_scales(case.family, "module", per_head)


def loaded_scales(report, kv_heads=None):
    """`{layer: {"k_scale": [...], ...}}` over all ranks.

    Ranks must agree on a per-tensor scale. Give `kv_heads` for per-head scales: the ranks' slices
    are then joined, and ranks that share a head must agree on it.
    """
    ranks = report.get("layers_by_rank", [report["layers"]])
    replicas = max(len(ranks) // kv_heads, 1) if kv_heads else len(ranks)
    scales = {}
    for module in ranks[0]:
        layer = next(int(part) for part in module.split(".") if part.isdigit())
        assert layer not in scales, f"two attention modules in layer {layer}"
        scales[layer] = {}
        for name in ("k_scale", "v_scale", "q_scale"):
            parts = [rank[module][name] for rank in ranks]
            assert all(part == parts[i - i % replicas] for i, part in enumerate(parts))
            scales[layer][name] = [float(x) for part in parts[::replicas] for x in part]
    return scales


def _break_tensors(case, scales):
    family, fault = ck.FAMILIES[case.family], case.fault
    last = family.module.format(family.layers[-1])
    named = {kind: f"{last}.{suffix}" for kind, suffix in ck.NAMES[case.name].items()}
    k = scales[named["k"]]
    reshape = {
        "scalar": lambda values: torch.tensor(values[0]),
        "matrix": lambda values: [values],
        "bfloat16": lambda values: torch.tensor(values, dtype=torch.bfloat16),
        "long": lambda values: values * 2,
        "short": lambda values: values[:-1],
        "one": lambda values: values[:1],
    }
    extras = {
        "stray-layer": {f"{family.module.format(9)}.k_scale": k},
        "stray-module": {f"{last.rpartition('.')[0]}.mlp.k_scale": k},
        "stray-prefix": {f"decoder.{named['k']}": k},
        "q-on-projection": {f"{last}.q_proj.q_scale": k},
        "zero-point": {f"{last}.k_zero_point": [0.0]},
        "affine": {f"{last}.{x}_proj.{x}_bias": torch.full((1, 2, 1, 32), 0.5) for x in "kv"},
        "prob": {f"{last}.prob_scale": [0.5]},
        "prob-on-child": {f"{last}.attn.prob_scale": [0.5]},
        "alias": {f"{last}.attn.k_scale": k},
        "alias-unequal": {f"{last}.attn.k_scale": [0.75], f"{last}.v_proj.v_scale": [0.375]},
        "vision": {f"{_VISION.get(case.family)}.k_scale": k},
        "on-linear-attention": {"model.layers.0.linear_attn.k_scale": k},
        "draft": {f"{_DRAFTS.get(case.family)}.self_attn.k_scale": k},
        "own-scales": {named["k"]: [0.75]},
    }
    if fault in PACKING_FAULTS:
        scales.clear()
    elif "=" in fault:
        kinds, _, bad = fault.partition("=")
        for name in (named[kind] for kind in kinds if kind in named):
            scales[name] = [*scales[name][:-1], BAD_VALUES.get(bad, 1.0)]
    elif fault in ("no-k", "no-v", "no-kv", "no-q"):
        for kind in fault.removeprefix("no-"):
            scales.pop(named.get(kind), None)
    elif fault == "no-scales":
        scales.clear()
    elif fault == "one-kv":
        scales |= {named[kind]: scales[named[kind]][:1] for kind in "kv"}
    elif fault == "q-by-kv-head":
        scales[named["q"]] = scales[named["q"]][: family.kv_heads]
    elif fault == "other-stem":
        for suffix in ck.NAMES[case.name].values():
            other = OTHER_STEMS[case.family].format(family.layers[-1])
            scales[f"{other}.{suffix}"] = scales.pop(f"{last}.{suffix}")
    elif fault in reshape:
        scales |= {name: reshape[fault](values) for name, values in scales.items()}
    else:
        scales |= extras.get(fault, {})


_VISION = {
    "gemma3_mm": "vision_tower.vision_model.encoder.layers.0.self_attn",
    "llama4_mm": "vision_model.model.layers.0.self_attn",
    "qwen2_5_vl": "visual.blocks.0.attn",
}
_DRAFTS = {"qwen3_next": "mtp.layers.0", "deepseek_v3": "model.layers.2"}


def _break_files(case, folder, scales):
    fault, config = case.fault, folder / "config.json"
    if fault == "unlisted":
        ck.unlist(folder)
    elif fault == "flat-tower":
        ck.rename_weights(folder / ck.WEIGHTS, r"vision_model\.", "")
    elif fault == "no-index":
        (folder / ck.INDEX).unlink()
    elif fault == "consolidated":
        shutil.copyfile(folder / ck.WEIGHTS, folder / "consolidated.safetensors")
    elif fault.startswith("duplicate"):
        file = "old.safetensors" if fault == "duplicate-first" else "update.safetensors"
        ck.add_shard(folder, file, {next(iter(scales)): [0.75]})
    elif fault in config_edits.EDITS:
        config_edits.edit_config(folder, fault)
    elif change := (CONFIG_FAULTS | PACKING_FAULTS).get(fault):
        edit_json(config, lambda c: c["quantization_config"].update(change))
    elif fault == "no-groups":
        edit_json(config, lambda c: c["quantization_config"].pop("config_groups", None))
    elif fault in ("float16", "float32"):
        edit_json(config, lambda c: c.update(dtype=fault))
    elif fault in ("compression-config", "in-text"):
        (folder / "hf_quant_config.json").unlink(missing_ok=True)
        edit_json(config, lambda c: _move_block(c, into_text=fault == "in-text"))


def _move_block(config, into_text):
    block = config.pop("quantization_config")
    if into_text:
        config["text_config"]["quantization_config"] = block
    else:
        config["compression_config"] = block
