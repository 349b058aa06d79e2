"""The example script, run for real."""

import json
from pathlib import Path

import torch

from testkit.models.checkpoints import read_tensors
from testkit.models.tiny import save_model
from tests.checkpoint.folders import contents
from tests.support.peer import needs_peer, run_with_peer
from tests.support.runs import write_rows

EXAMPLE = Path(__file__).parents[1] / "docs/examples/prepare_model.py"
# One process for all the runs, since importing llm-compressor takes most of the time.
RUNS = """
import json, runpy, sys
from kvcalib.calibration.edits import fit
fit.EFFORT["cpu"] = fit.EFFORT["cuda"] = fit.Effort(steps=10, scores=1 << 16)
main, statuses = runpy.run_path(sys.argv[1])["main"], []
for extra in (["passed"], ["taken", "--force", "--max-kl", "0"], ["taken"]):
    sys.argv[1:] = ["model", "--data", "rows.jsonl", "--held-out", "held-out.jsonl", *extra]
    statuses.append(main())
print(json.dumps(statuses))
"""


@needs_peer
def test_the_example_fits_quantises_calibrates_and_gates(tmp_path):
    save_model(tmp_path / "model", max_position_embeddings=512)
    write_rows(tmp_path / "held-out.jsonl", [512] * 5, seed=1)
    write_rows(tmp_path / "rows.jsonl", [64] * 4)
    before = contents(save_model(tmp_path / "taken", "qwen2"))
    run = run_with_peer(RUNS, EXAMPLE, tmp_path)
    assert json.loads(run.stdout.splitlines()[-1]) == [0, 1, 2], run.stderr
    assert run.stdout.count("vllm serve") == 1 and contents(tmp_path / "taken") == before
    tensors = read_tensors(tmp_path / "passed")
    assert tensors["model.layers.0.self_attn.k_proj.weight"].dtype == torch.float8_e4m3fn
    assert 0 < tensors["model.layers.0.self_attn.k_scale"].item() < 1
    assert json.loads((tmp_path / "passed/config.json").read_text())["kvcalib_fitted_context"]
