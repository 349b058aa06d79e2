"""What a cache loses in simulation, with and without an edit.

    python -m benchmarks.scales SOURCE UNEDITED EDITED... [--cache DTYPE] [--csv FILE]

The error is the KL in prefill from SOURCE with a 16-bit cache, as `verify --reference` measures it.
`alone` is the checkpoint with a 16-bit cache, and `floor` the KL between two such runs of it.
cases.py describes the table.
"""

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.evaluation.simulator.cache import QuantisedCache
from kvcalib.evaluation.simulator.scores import AGAIN, UNQUANTISED
from kvcalib.evaluation.simulator.streams import Streams, run_streams
from kvcalib.runtime.compute import choose_compute
from kvcalib.runtime.job import Job

from .cases import Cases, parser_for


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--gpu", help="whose kernels to imitate. Default: b200 for nvfp4, or h100")
    parser.add_argument("--dtype", help="float32 has no floor. Default: the one that is served")
    options = parser.parse_args()
    cases = Cases(options, options.gpu or ("b200" if options.cache == "nvfp4" else "h100"))
    compute = choose_compute(cases.source, "auto", options.dtype or cases.dtype)
    source = Job.open(cases.source, compute)
    print(f"Scoring {cases.rows}, in {compute.name} on {compute.device_name}.", flush=True)

    for name, launch in cases.launches.items():
        cache = QuantisedCache.of(launch.as_e4m3, "prefill")
        streams = Streams([cache], source, with_floor=True)
        scores, _ = run_streams(source.on(open_checkpoint(name)), cases.rows, streams, "Scoring")
        kls = scores[cache].kl, scores[UNQUANTISED].kl, scores[AGAIN].own_kl
        error, alone, floor = (kl[scores.followed].numpy() for kl in kls)
        cases.add(name, error, {"alone": alone, "floor": floor})


if __name__ == "__main__":
    main()
