"""Stock transformers over a fake-quantised fp8 KV cache, in which a fault can be planted.

It shares no code with kvcalib's runner. It suits models with plain causal attention and a plain
output head, such as Llama and GPT-2.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvcalib.scales import LayerScales

from .server_faults import SOUND, Fault, Shape

Json = dict[str, Any]
Rows = list[list[int]]
Scales = Sequence[LayerScales]

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
# Not cuDNN's, which builds a plan for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class _Cache:
    """One batch's K and V. A layer without scales keeps them in the model's dtype."""

    scales: dict[int, dict[str, Tensor]]
    capacity: int
    held: dict[tuple[int, str], Tensor] = field(default_factory=dict)

    def store(self, layer: int, kind: str, x: Tensor) -> Tensor:
        if layer not in self.scales:
            return x
        scaled = x.float() / self.scales[layer][kind]
        return scaled.clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)

    def load(self, layer: int, kind: str, stored: Tensor) -> Tensor:
        x = stored.to(torch.float32, copy=True)
        return x.mul_(self.scales[layer][kind]) if layer in self.scales else x

    def append(self, layer: int, kind: str, x: Tensor, positions: Tensor) -> Tensor:
        """Write `x` at `positions`, and read the whole cache back."""
        stored = self.store(layer, kind, x).contiguous()
        raw = stored.view(torch.uint8)  # torch cannot scatter fp8
        if (layer, kind) not in self.held:
            self.held[layer, kind] = raw.new_zeros(*raw.shape[:2], self.capacity, raw.shape[3])
        held = self.held[layer, kind].scatter_(2, positions[:, None, :, None].expand_as(raw), raw)
        return self.load(layer, kind, held.view(stored.dtype))


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, _: object, *, step: Any, **options: Any
) -> tuple[Tensor, None]:
    cache, positions, faults = step
    layer, dtype = module.layer_idx, q.dtype
    k, v = cache.append(layer, "k", k, positions), cache.append(layer, "v", v, positions)
    q = cache.load(layer, "q", cache.store(layer, "q", q)).to(dtype)
    out = q.new_zeros(())
    for fault, visible, struck in faults:  # the sound one is first, since a fault edits K and V
        if fault.cache:
            k, v = fault.cache(layer, k, v, torch.arange(cache.capacity, device=k.device))
        read = (x.to(dtype).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, *read, visible, scale=options.get("scaling")
        )
        out = attended.where(struck[:, None, :, None], out)
    return out.transpose(1, 2).contiguous(), None


class Model:
    """Load it once: it holds no state of a server's. Q is rounded too, as FlashAttention-3 does.

    With `scripts`, it gives one of those rows where it is asked to sample. That takes one pass in
    place of a thousand, and each step's log-probabilities are those that decoding would give.
    """

    def __init__(
        self,
        folder: str | Path,
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
        scripts: Sequence[Sequence[int]] = (),
    ) -> None:
        self.scripts = scripts
        transformers.AttentionInterface.register("faulty-server", _attend)
        self.device = torch.device(device)
        config = transformers.AutoConfig.from_pretrained(folder)
        vars(config).pop("quantization_config", None)  # the cache is ours to keep
        self.network = transformers.AutoModelForCausalLM.from_pretrained(
            folder, config=config, dtype=dtype, attn_implementation="faulty-server"
        ).to(self.device)

    def shape(self, length: int) -> Shape:
        config = self.network.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        return Shape(config.num_hidden_layers, heads, length)

    @torch.no_grad()
    def logits(
        self,
        rows: Sequence[Sequence[int]],
        scales: Sequence[LayerScales] = (),
        fault: Fault = SOUND,
    ) -> Tensor:
        """Teacher-forced, [rows, longest, vocab]. Without `scales`, nothing is quantised.

        For the fault, all but the first token were generated, and every row is its own.
        """
        hidden, _ = self._prefill(rows, [1] * len(rows), scales, replace(fault, row=None))
        return self.network.lm_head(hidden)

    @torch.no_grad()
    def complete(
        self, requests: Sequence[Json], scales: Sequence[LayerScales], fault: Fault
    ) -> list[Json]:
        """One batch. Its requests all ask for the same number of tokens, greedy or sampled."""
        prompts, count = [request["prompt"] for request in requests], requests[0]["max_tokens"]
        seeds = [request["seed"] for request in requests if request.get("temperature")]
        if seeds and self.scripts:
            steps = self._recite(prompts, count, seeds, scales, fault)
        else:
            steps = self._decode(prompts, count, seeds, scales, fault)
        most, parts = max(request.get("logprobs") or 0 for request in requests), []
        for ids, logprobs in steps:
            listed = torch.cat([ids[..., None], logprobs.topk(most).indices], 2)
            parts.append((listed, logprobs.gather(2, listed)))
        tokens, values = (torch.cat(part, 1).tolist() for part in zip(*parts, strict=True))
        return list(map(_reply, tokens, values))

    def _decode(
        self, prompts: Rows, count: int, seeds: list[int], scales: Scales, fault: Fault
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Tokens, [batch, steps], with the log-probabilities that each was chosen from."""
        rows, homes = _shared_rows(prompts) if count == 1 else (prompts, list(range(len(prompts))))
        width = max(map(len, rows))
        hidden, cache = self._prefill(rows, [width] * len(rows), scales, fault, count - 1)
        last = torch.tensor([[len(prompt) - 1] for prompt in prompts], device=self.device)
        hidden = hidden[homes, last[:, 0]][:, None]
        random = torch.Generator(self.device).manual_seed(sum(seeds))
        for generated in range(1, count + 1):
            logprobs = self._logprobs(hidden)
            if seeds:
                ids = logprobs[:, 0].exp().nan_to_num(1).multinomial(1, generator=random)
            else:
                ids = logprobs.argmax(2)
            yield ids, logprobs
            if generated < count:
                struck = fault.strikes(torch.full_like(last, generated))
                hidden = self._forward(ids, last + generated, cache, fault, struck)

    def _recite(
        self, prompts: Rows, count: int, seeds: list[int], scales: Scales, fault: Fault
    ) -> Iterator[tuple[Tensor, Tensor]]:
        answers = [list(Random(seed).choice(self.scripts)[:count]) for seed in seeds]
        rows = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)]
        hidden, _ = self._prefill(rows, list(map(len, prompts)), scales, fault)
        steps = torch.stack([hidden[n, len(p) - 1 :][:count] for n, p in enumerate(prompts)])
        ids = torch.tensor(answers, device=self.device)
        return zip(ids.split(128, 1), map(self._logprobs, steps.split(128, 1)), strict=True)

    def _logprobs(self, hidden: Tensor) -> Tensor:
        return self.network.lm_head(hidden).float().log_softmax(-1)

    def _prefill(
        self, rows: Rows, prompt_lengths: list[int], scales: Scales, fault: Fault, room: int = 0
    ) -> tuple[Tensor, _Cache]:
        ids = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row).long() for row in rows], True)
        heads = self.network.config.num_attention_heads
        by_layer = {own.layer: _on_device(own, heads, self.device) for own in scales}
        cache = _Cache(by_layer, ids.shape[1] + room)
        positions = torch.arange(ids.shape[1], device=self.device)[None]
        generated = (positions + 1 - positions.new_tensor(prompt_lengths)[:, None]).clamp(min=0)
        struck = fault.strikes(generated)
        return self._forward(ids.to(self.device), positions, cache, fault, struck), cache

    def _forward(
        self, ids: Tensor, positions: Tensor, cache: _Cache, fault: Fault, struck: Tensor
    ) -> Tensor:
        keys = torch.arange(cache.capacity, device=self.device)
        both = ((SOUND, ~struck), (fault, struck))
        faults = [(f, f.visible(positions, keys), where) for f, where in both if where.any()]
        with sdpa_kernel(_BACKENDS):
            return self.network.base_model(
                input_ids=ids,
                position_ids=positions,
                use_cache=False,
                step=(cache, positions, faults),
            ).last_hidden_state


@lru_cache(maxsize=256)
def _on_device(scales: LayerScales, heads: int, device: torch.device) -> dict[str, Tensor]:
    values = {"k": scales.k_scale, "v": scales.v_scale}
    values["q"] = tuple(s for s in scales.q_scale for _ in range(heads // len(scales.q_scale)))
    return {kind: torch.tensor(x, device=device)[:, None, None] for kind, x in values.items()}


def _shared_rows(prompts: list[list[int]]) -> tuple[list[list[int]], list[int]]:
    """A prompt that starts a longer one is read off that one's pass, as from a prefix cache."""
    rows: list[list[int]] = []
    for prompt in sorted(prompts, key=len, reverse=True):
        if not any(row[: len(prompt)] == prompt for row in rows):
            rows.append(prompt)
    return rows, [[row[: len(prompt)] for row in rows].index(prompt) for prompt in prompts]


def _reply(tokens: list[list[int]], values: list[list[float]]) -> Json:
    """Each step lists its chosen token, then the likeliest."""
    top = [
        {f"token_id:{token}": value for token, value in zip(*step, strict=True)}
        for step in zip(tokens, values, strict=True)
    ]
    logprobs = {"token_logprobs": [step[0] for step in values], "top_logprobs": top}
    return {"choices": [{"token_ids": [step[0] for step in tokens], "logprobs": logprobs}]}
