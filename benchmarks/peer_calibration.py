"""llm-compressor's KV-only calibration, as the peer in `benchmarks.calibration`.

python benchmarks/peer_calibration.py {default,tuned} MODEL ROWS.jsonl OUTPUT
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(mode: str, folder: str, data: str, output: str) -> None:
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    tuning = {}
    if mode == "tuned":
        model = model.to("cuda" if torch.cuda.is_available() else "cpu")
        tuning = {"pipeline": "basic", "batch_size": 8}
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    scheme |= {"symmetric": True, "observer": "static_minmax"}
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(folder),
        dataset=Dataset.from_list(rows),
        recipe=QuantizationModifier(kv_cache_scheme=scheme),
        num_calibration_samples=len(rows),
        max_seq_length=len(rows[0]["input_ids"]),
        **tuning,
    )
    model.save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
