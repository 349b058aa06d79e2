"""Take launch lines through `vllm serve`'s parser, its checks and its config, on a CPU.

    PYTHONPATH=. DIR/bin/python tests/oracles/vllm/parse.py [--rope] < JOBS

Each line of JOBS is a JSON list: a checkpoint's folder, then the words of a launch line. Each line
printed is vLLM's error as a JSON string, or null. No server starts. With --rope, the model is
built, and in place of null come the cosines and sines that it has for the last position.
"""

import argparse
import json
import logging
import os
import sys
import tempfile


def refuse(self, message):
    raise ValueError(message)


def last_angles(config):
    """Llama and others are built from transformers' own classes, which hold frequencies."""
    import torch
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model

    with set_current_vllm_config(config):
        distributed.destroy_model_parallel()
        distributed.initialize_model_parallel(1)
        modules = dict(initialize_model(config).named_modules())
    names = [name for name in modules if name.endswith("rotary_emb") and "vision" not in name]
    rope, last = modules[names[0]], config.model_config.max_model_len - 1
    if hasattr(rope, "cos_sin_cache"):
        return rope.cos_sin_cache[last].tolist()
    angles = last * rope.inv_freq
    return (torch.cat([angles.cos(), angles.sin()]) * rope.attention_scaling).tolist()


def error_of(parser, cli_args, words):
    from vllm.engine.arg_utils import AsyncEngineArgs

    try:
        parsed = parser.parse_args(["serve", *words])
        parsed.model = parsed.model_tag
        cli_args.validate_parsed_serve_args(parsed)
        config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config()
        return last_angles(config) if "--rope" in sys.argv else None
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def main(scratch):
    import load

    from survey.flags import cli_args

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.update(load.ENVIRONMENT, VLLM_CACHE_ROOT=scratch, VLLM_CONFIG_ROOT=scratch)
    logging.disable()
    load.install_platform()
    from vllm.distributed import init_distributed_environment
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
    argparse.ArgumentParser.error = refuse
    for line in sys.stdin:  # a parser's defaults are objects, which a line can change
        parser = FlexibleArgumentParser()
        cli_args().make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
        print(json.dumps(error_of(parser, cli_args(), json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
