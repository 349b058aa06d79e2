"""Edits of weights that are quantised already."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import kvcalib
from kvcalib.calibration.edits import store
from kvcalib.calibration.edits.feedback import Moments, round_with_feedback
from kvcalib.calibration.edits.find import Edits
from kvcalib.calibration.edits.maps import HeadMap, LayerEdit, Site
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.commands import calibrate_model
from kvcalib.errors import OptionError, OutputError, UnsupportedError
from kvcalib.weights import stored_weights
from testkit.models.families import load_stock, stock_logits
from testkit.models.quantise import FORMS, quantise
from testkit.models.tiny import edit_tensors, save_model
from tests.oracles.vllm import loader_command
from tests.support.fixtures import FIXTURES
from tests.support.runs import calibrated, finding, gated, write_rows

ORACLES = Path(__file__).parents[1] / "oracles"
ATTENTION = "model.layers.0.self_attn"
PEERS = ["llmc-fp8-weights", "modelopt-fp8-kv", "llmc-w4a16-weights"]
PER_TENSOR = ["fp8-static", "ct-fp8-tensor", "modelopt-fp8", "quark-tensor", "modelopt-fp8-kv"]
UNPACKED = ("int4", "w4a16", "fp4", "awq", "gptq", "ct-int8-packed")
UNSERVED = ("actorder", "desc-act", "gptq-zero-point", "v2-zero-point")
IN_ENGINES = [
    *PEERS,
    *PER_TENSOR[:-1],
    *("fp8-block", "ct-fp8-block", "ct-int8", "ct-mxfp8", "modelopt-mxfp8"),
    *("ct-nvfp4", "modelopt-nvfp4", "ct-mxfp4", "quark-mxfp4", "awq", "gptq"),
]


def known_edit(checkpoint):
    """Exact, and far from the identity: each rotary pair has an angle, and a gain of up to 8."""
    decoder, random = checkpoint.decoder, torch.Generator().manual_seed(0)
    dim, kv_heads = decoder.head_dim, decoder.num_kv_heads
    gain, angle = torch.rand(2, kv_heads, dim // 2, generator=random).repeat(1, 1, 2)
    gain, quarter_turn = 64 ** (gain - 0.5), torch.eye(dim).roll(dim // 2, 1)
    quarter_turn[dim // 2 :] *= -1
    turn = torch.diag_embed(angle.cos()) + angle.sin()[..., None] * quarter_turn
    q, k = (torch.arange(heads * dim).view(-1, dim) for heads in (decoder.num_heads, kv_heads))
    sites = Site("q_proj.weight", "q", q), Site("k_proj.weight", "k", k)
    if decoder.model_type == "phi3":
        sites = Site("qkv_proj.weight", "q", q), Site("qkv_proj.weight", "k", k + q.numel())
    return LayerEdit((HeadMap(sites, turn / gain[..., None], turn * gain[..., None]),))


def edited(source, output, device="cpu", **options):
    """`--align`, but layer 0 gets the known edit and layer 1 none. Returns the settled values."""
    edit, values = known_edit(open_checkpoint(source)), {}

    def find_edits(job, rows, method, seed, scratch):
        batches, stores = (
            job.batches(rows.rows),
            store.choose_stores(job.checkpoint, scratch, job.compute.device),
        )
        with job.forward(batches, stage="Editing") as forward:
            settled = stores[0].settled(edit, next(forward.layers()), batches)
        values.update({name: value.float().cpu() for name, value in settled.values.items()})
        return Edits(method, scratch, {0: edit, 1: LayerEdit()})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibrate_model, "find_edits", find_edits)
        data = write_rows(output.with_suffix(".jsonl"), [60, 41])
        options = {"align": True, "method": "search", "data": data, "samples": 2} | options
        calibrated(source, output, max_length=64, device=device, **options)
    return values


def read_tensors(folder):
    return {n: x for file in folder.glob("*.safetensors") for n, x in load_file(file).items()}


def decoded(folder):
    tensors, weights = read_tensors(folder), stored_weights(open_checkpoint(folder))
    return {name: each.decode(tensors, torch.float32).float() for name, each in weights.items()}


def distance(ours, theirs):
    """Of the worst row, as a share of its length."""
    return ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max()


def as_bytes(tensor):
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


def entry(folder):
    return json.loads((folder / "kvcalib.json").read_text())["alignments"][-1]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """For a form or a peer's checkpoint: the source, the output and the settled values."""
    root = tmp_path_factory.mktemp("stored")
    base = save_model(root / "base", head_dim=64, hidden_size=256, num_attention_heads=8)

    @cache
    def output(form):
        is_peer = form in PEERS
        source = FIXTURES / "checkpoints" / form if is_peer else quantise(base, root / form, form)
        source, folder = source if is_peer else source.folder, root / f"{form}-edited"
        return source, folder, edited(source, folder)

    return output


@pytest.mark.slow
@pytest.mark.parametrize("form", [*PEERS, *(f for f in FORMS if not f.endswith(UNSERVED))])
def test_the_output_holds_the_settled_edit_and_all_else_as_it_was(outputs, form):
    source, output, settled = outputs(form)
    before, after, edit = decoded(source), decoded(output), known_edit(open_checkpoint(source))
    unpacked = any(part in form for part in UNPACKED)
    for parameter, value in settled.items():
        name = f"{ATTENTION}.{parameter}"
        assert distance(after[name], value) < (0.004 if unpacked else 1e-6)
        exact = edit.apply(parameter, before[name])
        assert (after[name] - exact).norm() < (0.003 if unpacked else 0.06) * exact.norm()
    v = f"{ATTENTION}.v_proj.weight"
    assert torch.equal(after[v], before[v].bfloat16().float() if unpacked else before[v])

    old, new = read_tensors(source), read_tensors(output)
    scales = {s.tensor.name for c in (source, output) for s in open_checkpoint(c).scales}
    changing = tuple(f"{ATTENTION}.{x}" for x in ("q_proj.weight", "k_proj.weight"))
    changing = tuple(f"{ATTENTION}.{x}_proj." for x in "qkv") if unpacked else changing
    for name in old.keys() - scales:
        assert name.startswith(changing) or as_bytes(old[name]) == as_bytes(new[name]), name
    sizes = [sum(x.nbytes for name, x in each.items() if name not in scales) for each in (old, new)]
    assert entry(output)["added_bytes"] == sizes[1] - sizes[0]
    assert (sizes[1] > sizes[0]) == unpacked
    assert sorted(path.name for path in output.parent.glob(".*")) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["fp8-static", "ct-fp8-channel", "fp8-block", "ct-int8", "ct-int4"]
)
def test_v_keeps_its_values_where_it_is_stored_with_q_and_k(tmp_path, form, device):
    source = quantise(save_model(tmp_path / "base", "phi3"), tmp_path, form).folder
    settled = edited(source, tmp_path / "out", device)["qkv_proj.weight"]
    before, after = (decoded(f)[f"{ATTENTION}.qkv_proj.weight"] for f in (source, tmp_path / "out"))
    assert distance(after, settled) < 0.004 and distance(after[:192], before[:192]) > 1
    assert distance(after[192:], before[192:]) < (0.003 if form == "ct-int4" else 0.001)


def loaded_qkv(file):
    """Layer 0's, decoded from an engine's parameters."""
    parameters = torch.load(file)
    weight = parameters[f"{ATTENTION}.qkv_proj.weight"].float()
    weight = weight if len(weight) > weight.shape[1] else weight.T
    names = (f"{ATTENTION}.qkv_proj.weight_scale{end}" for end in ("", "_inv"))
    scale = next((parameters[name] for name in names if name in parameters), torch.ones(1))
    scale = 2 ** (scale - 127.0) if scale.dtype == torch.uint8 else torch.atleast_1d(scale)
    scale = scale[:1] if len(scale) == 3 else scale  # not yet merged: Q and K share theirs
    scale = scale.float().view(len(scale), -1)
    tile = torch.ones(len(weight) // len(scale), weight.shape[1] // scale.shape[1])
    return weight * torch.kron(scale, tile)


@pytest.fixture(scope="module")
def in_vllm(outputs):
    """By folder, the fused QKV after vLLM's own loading."""
    python = loader_command()[0]
    folders = [outputs(form)[1] for form in IN_ENGINES]
    folders += [outputs(form)[0] for form in PER_TENSOR if form not in PEERS]
    command = [python, ORACLES / "vllm/qkv.py", "--kv-cache-dtype", "fp8", *folders]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    reports = dict(zip(folders, map(json.loads, run.stdout.splitlines()), strict=True))

    def fused(folder):
        assert reports[folder]["loaded"], reports[folder]["error"]
        return loaded_qkv(f"{folder}.vllm")

    return fused


@pytest.mark.slow
@pytest.mark.parametrize("form", IN_ENGINES)
def test_vllm_loads_the_weights_that_were_meant(outputs, in_vllm, form):
    source, output, _ = outputs(form)
    q, k, v = (decoded(output)[f"{ATTENTION}.{x}_proj.weight"] for x in "qkv")
    loaded = in_vllm(output)
    assert distance(loaded[: -len(v)], torch.cat([q, k])) < 1e-6
    if form not in PER_TENSOR:
        assert distance(loaded[-len(v) :], v) < 1e-6
    elif form not in PEERS:  # vLLM rounds the source's V again too
        assert distance(loaded[-len(v) :], in_vllm(source)[-len(v) :]) < 0.001


@pytest.mark.slow
def test_sglang_loads_the_weights_that_were_meant(outputs):
    if not (python := os.environ.get("KVCALIB_SGLANG_PYTHON")):
        pytest.skip("KVCALIB_SGLANG_PYTHON does not name an interpreter that has SGLang")
    forms = [
        "llmc-w4a16-weights",
        "modelopt-nvfp4",
        "awq",
        "gptq",
        "ct-fp8-block",
        "modelopt-fp8-kv",
    ]
    jobs = "".join(json.dumps(["--model-path", str(outputs(f)[1])]) + "\n" for f in forms)
    command = [python, ORACLES / "sglang/qkv.py"]
    run = subprocess.run(command, input=jobs, capture_output=True, text=True, check=True)
    errors = [json.loads(line)["error"] for line in run.stdout.splitlines()]
    assert dict(zip(forms, errors, strict=True)) == dict.fromkeys(forms)
    for form in forms:
        output = outputs(form)[1]
        q, k = (decoded(output)[f"{ATTENTION}.{x}_proj.weight"] for x in "qk")
        loaded = loaded_qkv(f"{output}.sglang")[: len(q) + len(k)]
        assert distance(loaded, torch.cat([q, k])) < 1e-6, form


@pytest.mark.slow
def test_transformers_loads_an_output_with_unpacked_layers(outputs):
    pytest.importorskip("compressed_tensors")
    source, output, _ = outputs("llmc-w4a16-weights")
    ours, theirs = (stock_logits(load_stock(folder)) for folder in (output, source))
    assert (
        torch.vstack([*ours]).dist(torch.vstack([*theirs])) < 0.1 * torch.vstack([*theirs]).norm()
    )


def test_feedback_lowers_the_outputs_error_on_inputs_that_it_has_not_seen(device):
    random = torch.Generator().manual_seed(0)
    mixing = torch.randn(512, 512, generator=random) / torch.arange(1, 513)[:, None] ** 0.7
    mixing[:, 7] = 0  # an input that is always zero
    seen, unseen = (torch.randn(2, 2000, 512, generator=random) @ mixing).to(device)
    weight = torch.randn(64, 512, generator=random).to(device)
    scale, moments = torch.full_like(weight, 0.05), Moments(torch.zeros(512, 512, device=device))
    moments.add(seen)
    values = round_with_feedback(weight, scale, torch.round, moments)
    assert torch.equal(values, values.round())
    ours, plain = (
        (unseen @ (each * scale - weight).T).square().sum()
        for each in (values, (weight / scale).round())
    )
    assert ours < 0.3 * plain


@pytest.fixture(scope="module")
def outliers(tmp_path_factory):
    """FP8 weights, and a huge constant channel outside RoPE, which --align takes away."""
    root = tmp_path_factory.mktemp("outliers")
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    base = save_model(root / "base", "glm4", rope_parameters=rope)

    def change(weights):
        for layer in (0, 1):
            for x in "qk":
                weights[f"model.layers.{layer}.self_attn.{x}_proj.bias"][30::32] = 20

    edit_tensors(base / "model.safetensors", change)
    return quantise(base, root, "ct-fp8-channel").folder


def aligned(source, output, **options):
    data = write_rows(output.with_suffix(".jsonl"), [260] * 20)
    options = {"align": True, "data": data, "samples": 2, "device": "cpu"} | options
    return kvcalib.calibrate(source, output, **options)


@pytest.mark.slow
def test_align_is_proved_from_its_source_and_later_checks_count_its_cost(
    outliers, tmp_path, device
):
    result = aligned(outliers, tmp_path / "out", device=device)
    output, quality = result.output, result.quality
    assert result.ok and result.subject.reference and len(entry(output)["tensors"]) == 8
    assert 0 < quality.kl_weights < quality.kl_unscaled and quality.kl < quality.kl_unscaled / 2
    assert "keep their format" in finding(result, "aligned").message
    assert finding(kvcalib.verify(output, static=True), "fit-proven")
    with pytest.raises(UnsupportedError, match="edited and rounded once"):
        aligned(output, tmp_path / "again", fit=True)

    (output / "kvcalib.json").unlink()
    assert finding(kvcalib.verify(output, static=True), "fit-unproven")
    measured = gated(output, tmp_path, reference=outliers)
    assert "fit-unproven" not in {each.code for each in measured.findings}


@pytest.mark.slow
def test_a_layer_keeps_its_weights_if_storing_spoils_the_edit(outliers, tmp_path, monkeypatch):
    real, calls = store.round_with_feedback, []

    def spoils_layer_0(*arguments):
        calls.append(None)
        return real(*arguments) * (1 if len(calls) > 2 else -50)

    monkeypatch.setattr(store, "round_with_feedback", spoils_layer_0)
    output = aligned(outliers, tmp_path / "out", no_verify=True).output
    old, new = read_tensors(outliers), read_tensors(output)
    changed = {name for name in old if as_bytes(old[name]) != as_bytes(new[name])}
    assert {name.split(".")[2] for name in (*changed, *entry(output)["tensors"])} == {"1"}


@pytest.mark.slow
def test_weights_that_rule_scales_out_are_edited_and_measured_at_one(outliers, tmp_path):
    source = quantise(outliers.with_name("base"), tmp_path, "awq").folder
    result = aligned(source, tmp_path / "out")
    assert result.ok and result.quality.kl < result.quality.kl_unscaled / 2
    assert finding(result, "scales-ruled-out").severity == "warning"
    assert "--kv-cache-dtype fp8" in result.engines["vllm"].serve_command
    assert (
        f"adds {entry(result.output)['added_bytes']:,} bytes" in finding(result, "aligned").message
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "cache", "fix"),
    [
        ("ct-fp8-channel", "fp8", "Calibrate the source without an edit."),
        ("ct-fp8-channel", "int4_per_token_head", "Serve the source instead."),
        ("awq", "fp8", "Serve the source instead."),
    ],
)
def test_a_costly_edit_is_sent_back_to_calibrate_only_if_that_has_scales_to_write(
    outliers, tmp_path, form, cache, fix
):
    source = quantise(outliers.with_name("base"), tmp_path, form).folder
    result = aligned(source, tmp_path / "out", cache_dtype=cache, max_kl=1e-9)
    assert finding(result, "high-weights-kl").fix.startswith(fix)


@pytest.mark.slow
def test_an_edit_of_quantised_weights_never_replaces_its_source(outliers):
    with pytest.raises(OptionError, match="keeps that source"):
        kvcalib.calibrate(outliers, align=True, in_place=True, device="cpu")


@pytest.mark.slow
def test_the_space_for_16_bit_weights_is_checked_before_the_run(outputs, tmp_path, monkeypatch):
    source, output, _ = outputs("ct-int4")
    options = {"dry_run": True, "no_verify": True, "device": "cpu", "samples": 2}
    plain, largest = (
        kvcalib.calibrate(source, tmp_path / "out", align=align, **options).plan.bytes_to_write
        for align in (False, True)
    )
    assert largest - plain == pytest.approx(2 * entry(output)["added_bytes"], rel=0.01)
    usage = type("Usage", (), {"free": largest - 1})
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    monkeypatch.setattr("kvcalib.checkpoint.write.space._has_reflinks", lambda *_: False)
    with pytest.raises(OutputError, match="needs"):
        kvcalib.calibrate(source, tmp_path / "out", align=True, **options)
