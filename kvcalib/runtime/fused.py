"""Faster elementwise steps between a layer's matrix products, on a GPU in 16 bits.

transformers spells RMSNorm, RoPE and SwiGLU as chains of small operations, which take a quarter of
an 8B model's time. Most models carry copies of Llama's. A step is replaced only where its bytecode
is the same as Llama's, so a model that differs in any way keeps its own.

RoPE is a function of the model's source file, not a module, so it is the one global of
transformers that kvcalib patches. `fused_steps` puts it back.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama

from . import elementwise, gated_product

_MLP_TOKENS = 16384  # of one row at a time: its activations are most of a long row's memory


@contextmanager
def fused_steps(layers: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in layers.modules():
            if forward := _fused_forward(module):
                module.forward = forward
                undo.callback(delattr, module, "forward")
        for name in {type(module).__module__ for module in layers.modules()}:
            source: Any = sys.modules[name]
            if all(
                _same_code(getattr(source, function, None), getattr(llama, function))
                for function in ("apply_rotary_pos_emb", "rotate_half")
            ):
                stock = source.apply_rotary_pos_emb
                undo.callback(setattr, source, "apply_rotary_pos_emb", stock)
                source.apply_rotary_pos_emb = wraps(stock, updated=())(partial(_rope, stock))
        yield


def _fused_forward(module: Any) -> Callable[[Tensor], Tensor] | None:
    forward = type(module).forward
    if _same_code(forward, llama.LlamaRMSNorm.forward):
        return partial(_rms_norm, module)
    if _same_code(forward, llama.LlamaMLP.forward) and type(module.act_fn) is type(ACT2FN["silu"]):
        return partial(_swiglu_mlp, module)
    return None


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    if x.dtype != module.weight.dtype:
        return type(module).forward(module, x)  # type: ignore[no-any-return]
    return torch.nn.functional.rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)


def _swiglu_mlp(module: Any, x: Tensor) -> Any:
    if x.shape[-2] > _MLP_TOKENS:
        return torch.cat([_swiglu_mlp(module, piece) for piece in x.split(_MLP_TOKENS, -2)], -2)
    gate, up = module.gate_proj, module.up_proj
    if _is_bare(gate) and _is_bare(up) and gated_product.fits(x, gate.weight, up.weight):
        return module.down_proj(gated_product.gated_product(x, gate.weight, up.weight))
    return module.down_proj(elementwise.swiglu(gate(x), up(x)))


def _is_bare(module: Any) -> bool:
    """Whether it is one product and no more. Quantised ones round their inputs first."""
    is_changed = "forward" in vars(module) or module._forward_pre_hooks or module._forward_hooks
    return type(module) is nn.Linear and module.bias is None and not is_changed


def _rope(
    stock: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *rest: Any, **more: Any
) -> Any:
    usual = q.is_cuda and q.ndim == 4 and cos.shape == (1, *q.shape[2:]) and cos.dtype == q.dtype
    if rest or more or not usual or k.shape[2:] != q.shape[2:] or {q.stride(3), k.stride(3)} != {1}:
        return stock(q, k, cos, sin, *rest, **more)
    return elementwise.rope(q, cos, sin), elementwise.rope(k, cos, sin)


def _same_code(function: Any, reference: Any) -> bool:
    def body(function: Any) -> tuple[object, ...] | None:
        if isinstance(function, nn.Module):  # as the `kernels` package wraps one, if installed
            function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        function = inspect.unwrap(function)
        code = getattr(function, "__code__", None)
        return code and (
            code.co_code,
            code.co_names,
            [constant for constant in code.co_consts if not isinstance(constant, str)],
            function.__defaults__,
        )

    return body(reference) is not None and body(function) == body(reference)
