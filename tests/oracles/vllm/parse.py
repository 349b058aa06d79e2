"""Take launch lines through `vllm serve`'s parser, its checks and its config, on a CPU.

    PYTHONPATH=. DIR/bin/python tests/oracles/vllm/parse.py < JOBS

Each line of JOBS is a JSON list: a checkpoint's folder, then the words of a launch line. Each line
printed is vLLM's error as a JSON string, or null. No model is built, and no server starts.
"""

import argparse
import json
import logging
import os
import sys
import tempfile


def refuse(self, message):
    raise ValueError(message)


def error_of(parser, cli_args, words):
    from vllm.engine.arg_utils import AsyncEngineArgs

    try:
        parsed = parser.parse_args(["serve", *words])
        parsed.model = parsed.model_tag
        cli_args.validate_parsed_serve_args(parsed)
        AsyncEngineArgs.from_cli_args(parsed).create_engine_config()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def main(scratch):
    import load

    from survey.flags import cli_args

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.update(load.ENVIRONMENT, VLLM_CACHE_ROOT=scratch, VLLM_CONFIG_ROOT=scratch)
    logging.disable()
    load.install_platform()
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    argparse.ArgumentParser.error = refuse
    for line in sys.stdin:  # a parser's defaults are objects, which a line can change
        parser = FlexibleArgumentParser()
        cli_args().make_arg_parser(parser.add_subparsers(dest="subparser").add_parser("serve"))
        print(json.dumps(error_of(parser, cli_args(), json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
