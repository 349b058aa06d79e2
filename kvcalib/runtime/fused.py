"""Faster elementwise steps between a layer's matrix products, on a GPU in 16 bits.

transformers spells RMSNorm, RoPE and SwiGLU as chains of small operations, which take a quarter of
an 8B model's time. Most models carry copies of Llama's. A step is replaced only where its bytecode
is the same as Llama's, so a model that differs in any way keeps its own.

The same goes for Gemma's norm and Qwen3-Next's linear attention. RoPE and two steps of that are
functions of the model's source file, not modules, so they are the only globals of transformers
that kvcalib patches. `fused_steps` puts them back.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import CodeType, ModuleType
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
        for source in {sys.modules[type(module).__module__] for module in layers.modules()}:
            for name, own in _fused_functions(source):
                stock = getattr(source, name)
                setattr(source, name, wraps(stock, updated=())(partial(own, stock)))
                undo.callback(setattr, source, name, stock)
        yield


def _fused_forward(module: Any) -> Callable[..., Tensor] | None:
    forward = type(module).forward
    if _same_code(forward, llama.LlamaRMSNorm.forward):
        return partial(_rms_norm, module)
    if _same_code(forward, llama.LlamaMLP.forward) and type(module.act_fn) is type(ACT2FN["silu"]):
        return partial(_swiglu_mlp, module)
    if hasattr(module, "_norm"):
        from transformers.models.gemma.modeling_gemma import GemmaRMSNorm as Gemma

        if _same_code(forward, Gemma.forward) and _same_code(type(module)._norm, Gemma._norm):
            return lambda x: elementwise.offset_norm(x, module.weight, module.eps)
    if (
        type(module).__name__.endswith("RMSNormGated")
        and getattr(module, "activation", "") == "silu"
    ):
        from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated as Qwen

        if _same_code(forward, Qwen.forward):
            return partial(_gated_norm, module)
    return None


def _fused_functions(source: ModuleType) -> Iterator[tuple[str, Callable[..., Any]]]:
    """By name. Each takes the stock function first, for the calls that it leaves to that."""

    def are_as_in(usual: ModuleType, *names: str) -> bool:
        return all(_same_code(getattr(source, x, None), getattr(usual, x, None)) for x in names)

    if are_as_in(llama, "apply_rotary_pos_emb", "rotate_half"):
        yield "apply_rotary_pos_emb", _rope
    if hasattr(source, "torch_chunk_gated_delta_rule"):
        from transformers.models.qwen3_next import modeling_qwen3_next as qwen

        if are_as_in(qwen, "torch_chunk_gated_delta_rule", "l2norm"):
            yield "torch_chunk_gated_delta_rule", _delta_rule
        if are_as_in(qwen, "causal_conv1d_fn"):
            yield "causal_conv1d_fn", _convolution


def _convolution(stock: Any, x: Tensor, weight: Tensor, bias: Any = None, **more: Any) -> Any:
    usual = bias is None and more.get("activation") == "silu" and more.get("dilation", 1) == 1
    if not (usual and x.is_cuda and x.dtype == weight.dtype):
        return stock(x, weight, bias, **more)
    return elementwise.causal_convolution(x.mT, weight).mT


def _delta_rule(stock: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **more: Any) -> Any:
    from .delta_rule import WIDEST_KEY, gated_delta_rule

    is_one_run = more.get("initial_state") is None and more.get("cu_seqlens") is None
    usual = (
        is_one_run and more.get("use_qk_l2norm_in_kernel") and not more.get("output_final_state")
    )
    fits = q.is_cuda and q.dtype.itemsize == 2 and q.dtype == k.dtype and k.shape[3] <= WIDEST_KEY
    if rest or not (usual and fits and q.shape == k.shape and v.shape[2] % k.shape[2] == 0):
        return stock(q, k, v, *rest, **more)
    return gated_delta_rule(q, k, v, more["g"], more["beta"]), None


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    if x.dtype != module.weight.dtype:
        return type(module).forward(module, x)  # type: ignore[no-any-return]
    return torch.nn.functional.rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)


def _gated_norm(module: Any, x: Tensor, gate: Tensor) -> Tensor:
    if x.dtype != module.weight.dtype:
        return type(module).forward(module, x, gate)  # type: ignore[no-any-return]
    return _rms_norm(module, x) * nn.functional.silu(gate)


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
        return code and (_steps(code), function.__defaults__)

    return body(reference) is not None and body(function) == body(reference)


def _steps(code: CodeType) -> tuple[object, ...]:
    """What code does, wherever it stands. A comprehension within it is code too."""
    constants = (constant for constant in code.co_consts if not isinstance(constant, str))
    return (
        code.co_code,
        code.co_names,
        [_steps(x) if isinstance(x, CodeType) else x for x in constants],
    )
