"""The host's memory, a shortage of it, and a device that does not start."""

import errno
from dataclasses import replace

import pytest
import torch

import kvcalib
from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.errors import DeviceError
from kvcalib.options import VerifyOptions
from kvcalib.progress import Note, Step
from kvcalib.runtime import compute, forward, offload
from kvcalib.runtime.compute import Compute, is_out_of_memory
from kvcalib.runtime.job import Job
from kvcalib.runtime.offload import available_bytes
from kvcalib.runtime.ranks import ALONE
from kvcalib.runtime.start import starting_device
from tests.support.runs import calibrated, written_scales

GIB = 1 << 30
CPU = Compute(torch.device("cpu"), torch.float32)


def v2(folder, limit, used, cache=0, high="max"):
    stat = f"anon 7\nfile {cache + 5}\nactive_file {cache // 2}\ninactive_file {cache // 2}"
    files = {"max": limit, "high": high, "current": used, "stat": stat}
    return {f"sys/fs/cgroup/{folder}/memory.{name}": text for name, text in files.items()}


def v1(folder, limit, used, cache=0):
    stat = f"active_file 7\ntotal_active_file {cache // 2}\ntotal_inactive_file {cache // 2}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"sys/fs/cgroup/memory/{folder}/memory.{name}": text for name, text in files.items()}


# /proc/self/cgroup, the cgroups' files, and the GiB that are left on a machine with 100 free.
HOSTS = {
    "no cgroups": ("", {}, 100),
    "no limit": ("0::/", v2("", "max", 5 * GIB), 100),
    "a limit above the machine's": ("0::/", v2("", 500 * GIB, 5 * GIB), 100),
    "a container": ("0::/", v2("", 16 * GIB, 10 * GIB), 6),
    "full of page cache": ("0::/", v2("", 16 * GIB, 16 * GIB, cache=12 * GIB), 12),
    "throttled": ("0::/", v2("", 16 * GIB, 2 * GIB, high=8 * GIB), 6),
    "over its limit": ("0::/", v2("", "max", 9 * GIB, high=8 * GIB), 0),
    "a limit on a parent": (
        "0::/job/step",
        v2("job", 16 * GIB, 13 * GIB) | v2("job/step", 8 * GIB, GIB) | v2("other", GIB, GIB),
        3,
    ),
    "v1": ("5:cpu:/b\n4:memory:/a\n0::/", v1("a", 16 * GIB, 14 * GIB, 4 * GIB) | v1("b", 0, 0), 6),
    "v1 with no limit": ("4:memory:/", v1("", 9223372036854771712, GIB), 100),
    "v1, named by the host's path": ("4:memory:/docker/a:b", v1("", 16 * GIB, 10 * GIB), 6),
    "only a limit is shown": ("0::/", {"sys/fs/cgroup/memory.max": 4 * GIB}, 4),
}


@pytest.mark.parametrize("host", HOSTS)
def test_available_memory_is_within_every_cgroups_limit_and_use(host, tmp_path):
    membership, files, gib = HOSTS[host]
    meminfo = f"MemTotal: {200 << 20} kB\nMemAvailable:   {100 << 20} kB\nHugePages_Total: 0"
    for name, text in (files | {"proc/meminfo": meminfo, "proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n" if text != "" else "")
    assert available_bytes(tmp_path) == gib * GIB


def test_a_rank_spills_what_the_leader_alone_could_keep(tiny_llama, monkeypatch):
    spilled, on_disk = [], offload._on_disk
    monkeypatch.setattr(offload, "_on_disk", lambda x: spilled.append(x) or on_disk(x))
    row_bytes = 2048 * 128 * 4
    monkeypatch.setattr(offload, "available_bytes", lambda: 2 * 4 * row_bytes)
    one_of_four = Job.open(open_checkpoint(tiny_llama), CPU, ranks=replace(ALONE, local_size=4))

    def batches_spilled(job):
        spilled.clear()
        with job.forward(job.batches([[1] * 512] * 16), stage=""):
            return len(spilled)

    assert batches_spilled(one_of_four) == 3
    assert batches_spilled(one_of_four.alone()) == 0


@pytest.mark.parametrize(
    ("error", "short"),
    [
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate"), True),
        (RuntimeError("unable to mmap 80 bytes from file <a>: Cannot allocate memory (12)"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (torch.AcceleratorError("CUDA error: out of memory"), True),
        (MemoryError(), True),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), False),
        (OSError(errno.ENOENT, "No such file", "out of memory"), False),
    ],
)
def test_a_shortage_is_known_whichever_library_reports_it(error, short):
    assert is_out_of_memory(error) == short


class ShortWhileChecking:
    """A progress callback. The layers run out of memory in these tries at checking the edit."""

    def __init__(self, monkeypatch, failing):
        self.tries, self.retries, call = 0, 0, forward.LayerCall.__call__

        def cramped(*arguments):
            if self.tries in failing:
                raise torch.OutOfMemoryError("out of memory")
            return call(*arguments)

        monkeypatch.setattr(forward.LayerCall, "__call__", cramped)

    def __call__(self, event):
        if isinstance(event, Step):
            self.tries += (event.stage, event.done) == ("Checking the edit", 0)
        self.retries += isinstance(event, Note) and event.text.startswith("Out of memory")


ALIGN = {"method": "search", "align": True, "samples": 2, "max_length": 32}


def test_each_pass_that_checks_an_edit_is_tried_again(tiny_llama, tmp_path, monkeypatch):
    expected = written_scales(calibrated(tiny_llama, tmp_path / "roomy", **ALIGN))
    progress = ShortWhileChecking(monkeypatch, failing={1, 3, 5})
    output = calibrated(tiny_llama, tmp_path / "out", progress=progress, **ALIGN)
    assert (progress.tries, progress.retries) == (6, 3)
    assert written_scales(output) == expected


def test_an_edit_that_cannot_be_checked_is_not_written(tiny_llama, tmp_path, monkeypatch):
    progress = ShortWhileChecking(monkeypatch, failing=range(1, 100))
    with pytest.raises(DeviceError, match="Out of memory"):
        calibrated(tiny_llama, tmp_path / "out", progress=progress, **ALIGN)
    assert progress.retries and not list(tmp_path.iterdir())


@pytest.fixture
def failing_gpu(monkeypatch):
    """Call it with the error that the GPU's first product is to raise."""

    def install(error):
        def first_product(_):
            raise error

        gpu = Compute(torch.device("cuda", 0), torch.bfloat16)
        monkeypatch.setattr(compute, "choose_compute", lambda *_: gpu)
        monkeypatch.setattr(compute, "first_product", first_product)

    return install


@pytest.mark.parametrize("kind", [RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError])
def test_a_gpu_that_does_not_start_ends_the_job(kind, failing_gpu, tiny_llama, sound, tmp_path):
    failing_gpu(kind("no driver\nCompile with TORCH_USE_CUDA_DSA"))
    with pytest.raises(DeviceError, match=r"cuda:0 did not start: no driver$"):
        kvcalib.calibrate(tiny_llama, tmp_path / "out")
    with pytest.raises(DeviceError, match="did not start"):
        kvcalib.verify(sound)
    assert not list(tmp_path.iterdir())


def test_a_failed_import_does_not_hide_the_gpus_failure(failing_gpu, sound):
    failing_gpu(RuntimeError("no driver"))
    starting = starting_device(open_checkpoint(sound), VerifyOptions(checkpoint=sound), ALONE)
    with pytest.raises(DeviceError, match="no driver"), starting:
        raise ImportError("libcuda.so.1")


def test_a_failed_import_is_raised_if_the_device_starts(sound):
    options = VerifyOptions(checkpoint=sound, device="cpu")
    starting = starting_device(open_checkpoint(sound), options, ALONE)
    with pytest.raises(ImportError, match="transformers"), starting:
        raise ImportError("transformers")
