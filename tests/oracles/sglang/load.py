"""Run SGLang 1.0.1's own loader on a CPU, and print the KV scales that it ends up with.

    DIR/bin/python load.py < JOBS

Each line of JOBS is a JSON list: the arguments of one `sglang serve`. Each line printed is a JSON
object: `loads`, `error`, `kv_cache_dtype`, for every rank `scales`, [K, V] by layer, and the
parameters of quantised modules that the load left `unset`. The job "every-model" makes it import
all of its model files, and answers with their `architectures`.

SGLang's own code parses the arguments and configs, builds the model, reads the shards, renames and
loads every tensor, post-processes the scales, reads --quantization-param-path and picks the cache
dtype. `stand_ins.py` lists what is replaced. No attention backend is built and nothing is served.
"""

import argparse
import json
import logging
import os
import re
import sys
import traceback
import warnings
from unittest import mock

import stand_ins

ON_A_CPU = ("--device", "cpu", "--disable-radix-cache")
MARK = 0x5B  # in every byte of a parameter, until something is loaded into it


def quantised_parameters(model):
    """Those of each module that has a scale, but for attention's own."""
    from sglang.srt.layers.radix_attention import RadixAttention

    for prefix, module in model.named_modules():
        is_scaled = any("scale" in name for name, _ in module.named_parameters(recurse=False))
        if is_scaled and hasattr(module, "quant_method") and not isinstance(module, RadixAttention):
            yield from module.named_parameters(prefix, recurse=False)


def as_bytes(parameter):
    import torch

    return parameter.data.reshape(-1).view(torch.uint8)


def is_ones(parameter):
    """The experts' loader takes that to mean unset, so it stays in the place of the mark."""
    return parameter.is_floating_point() and bool((parameter.float() == 1).all())


def marking_parameters():
    from sglang.srt.model_loader import loader

    def marked(*given, **named):
        model = build(*given, **named)
        for _, parameter in quantised_parameters(model):
            if not is_ones(parameter):
                as_bytes(parameter).fill_(MARK)
        return model

    build = loader._initialize_model
    return mock.patch.object(loader, "_initialize_model", marked)


def unset_parameters(model):
    found = quantised_parameters(model)
    return [name for name, x in found if is_ones(x) or (as_bytes(x) == MARK).all()]


def load_rank(arguments, rank):
    import torch
    from sglang.srt import runtime_context
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
    from sglang.srt.model_executor.model_runner_components import load_model_utils
    from sglang.srt.model_loader import get_model
    from sglang.srt.server_args import ServerArgs

    runtime_context.reset_context()
    server_args = ServerArgs.from_cli_args(argparse.Namespace(**vars(arguments)))
    runtime_context.publish(server_args, role="scheduler", ranks=runtime_context.SpawnRanks(rank))
    with stand_ins.lone_rank(rank, arguments.tp_size), marking_parameters():
        config = ModelConfig.from_server_args(server_args)
        model = get_model(
            model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu")
        )
        flag = runtime_context.get_model().kv_cache_dtype
        load_model_utils.load_kv_cache_scales(model=model, kv_cache_dtype=flag, device="cpu")
    _, dtype = configure_kv_cache_dtype(
        server_args_kv_cache_dtype=flag,
        quant_config=getattr(model, "quant_config", None),
        model_dtype=config.dtype,
        is_draft_worker=False,
        is_dflash=False,
        speculative_draft_attention_backend=None,
    )
    reads_file = hasattr(model, "load_kv_cache_scales")
    names = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}
    scales = {
        # Not `layer_id`, which in a layer that shares a cache is its source's.
        re.findall(r"\.(\d+)\.", name)[-1]: [
            1.0 if s is None else float(s) for s in (module.k_scale, module.v_scale)
        ]
        for name, module in model.named_modules()
        # An MLA layer has a second module, for prefill; the cache is written through attn_mqa.
        if isinstance(module, RadixAttention) and not name.endswith("attn_mha")
    }
    ropes = (m for name, m in model.named_modules() if name.endswith("self_attn.rotary_emb"))
    last = slice(config.context_len - 1, config.context_len)
    angles = getattr(next(ropes, None), "cos_sin_cache", torch.zeros(0))[last].flatten().tolist()
    unset = unset_parameters(model)
    return names.get(dtype, str(dtype).removeprefix("torch.")), scales, reads_file, angles, unset


def every_model():
    from sglang.srt.models import registry

    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ""
    registry.import_model_classes.cache_clear()
    classes = registry.import_model_classes("sglang.srt.models")
    registry.ModelRegistry.models.update(classes)
    generative = (name for name in classes if re.search("CausalLM|Generation|LMHeadModel", name))
    return {"architectures": sorted(generative)}


def parses(parser, words):
    try:
        parser.parse_args(["--model-path", "model", *words])
    except SystemExit:
        return False
    return True


def config_error(parser, words):
    """Why SGLang would stop before it builds the model, or None."""
    from sglang.srt import runtime_context
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

    try:
        runtime_context.reset_context()
        server_args = ServerArgs.from_cli_args(parser.parse_args([*words, *ON_A_CPU]))
        runtime_context.publish(server_args, role="scheduler", ranks=runtime_context.SpawnRanks(0))
        server_args.check_server_args()
        ModelConfig.from_server_args(server_args)
    except (Exception, SystemExit) as error:
        return repr(error)
    return None


def run(parser, job):
    if job == "every-model":
        return every_model()
    if isinstance(job, dict):
        return (
            parses(parser, job["parse"]) if "parse" in job else config_error(parser, job["config"])
        )
    arguments = parser.parse_args([*job, *ON_A_CPU])
    try:
        ranks = [load_rank(arguments, rank) for rank in range(arguments.tp_size)]
    except Exception as error:
        traceback.print_exc()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.filename.rpartition('site-packages/')[2]}:{frame.lineno}"
        return {"loads": False, "error": f"{type(error).__name__}: {error} [{place}]"}
    dtypes, scales, reads_file, angles, unset = zip(*ranks, strict=True)
    found = {"kv_cache_dtype": dtypes[0], "scales": scales, "reads_file": reads_file[0]}
    return {"loads": True, "error": None, "last_angles": angles[0], "unset": unset[0]} | found


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # keep the libraries' own printing out of the answers
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    stand_ins.install()
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    for line in sys.stdin:
        print(json.dumps(run(parser, json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
