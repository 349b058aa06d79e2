"""How weights get from their shards to the device."""

from queue import Queue

import pytest
import torch

from kvcalib.checkpoint.contents import open_checkpoint
from kvcalib.runtime.read_ahead import reading_ahead
from testkit.models.families import runner_logits


@pytest.mark.gpu
def test_weights_that_are_uploaded_in_pieces_arrive_whole(tiny_llama, monkeypatch):
    expected = runner_logits(tiny_llama, device="cuda")
    monkeypatch.setattr("kvcalib.runtime.shard_reader._LARGE_BYTES", 1000)
    monkeypatch.setattr("kvcalib.runtime.shard_reader._UPLOAD_BYTES", 1000)
    assert torch.equal(runner_logits(tiny_llama, device="cuda"), expected)


def test_reading_ahead_takes_the_first_layers_first(tiny_llama, monkeypatch):
    checkpoint, read = open_checkpoint(tiny_llama), Queue()
    monkeypatch.setattr(type(checkpoint.files), "read", lambda _, *piece: read.put(piece))
    starting = {tensor.start: name for name, tensor in checkpoint.weights.items()}
    with reading_ahead(checkpoint):
        names = [starting[read.get(timeout=60)[1]] for _ in starting]
    layers = [int(name.split(".")[2]) if ".layers." in name else -1 for name in names]
    assert layers == sorted(layers) and set(names) == checkpoint.weights.keys()
