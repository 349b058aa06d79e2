#!/bin/sh
# Pack SGLang 1.0.1 with its fa3 and triton backends, to test on a GPU host without network.
#
#     sh tests/oracles/sglang/pack.sh DIR
#
# Writes DIR/sglang00, DIR/sglang01, ... (60 MB at most) and DIR/sglang.sha256, for unpack.sh.
# Needs zstd and readelf.
#
# The host is x86-64 with a Hopper GPU and provides Python 3.12, torch 2.11.0 for CUDA 13, nvcc, a
# C++ compiler and the common packages that unpack.sh checks for. SGLang 1.0.1 pins a newer torch,
# so its compiled kernels are taken from sglang-kernel 0.4.5, the last build for torch 2.11. That
# holds FlashAttention-3 too, which later moved to the package sgl-fa3. FlashInfer is left out.
set -eu
out=${1:?usage: pack.sh DIR}
mkdir -p "$out"
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT

platforms="--platform manylinux1_x86_64 --platform manylinux2014_x86_64"
for glibc in 17 24 26 27 28 31 34; do platforms="$platforms --platform manylinux_2_${glibc}_x86_64"; done

# shellcheck disable=SC2086
"${PYTHON:-python3}" -m pip install --quiet --no-deps --no-compile --only-binary=:all: \
    --python-version 3.12 --implementation cp $platforms --target "$site" \
    sglang==1.0.1 sglang-kernel==0.4.5 apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 \
    transformers==5.19.0 xgrammar==0.2.9 \
    annotated-doc==0.0.7 annotated-types==0.8.0 anyio==4.16.0 blake3==1.0.12 dill==0.4.1 \
    distro==1.9.0 easydict==1.13 fastapi==0.170.9 gguf==0.19.0 h11==0.16.0 idna==3.22 jiter==0.21.0 \
    jsonschema==4.26.0 jsonschema-specifications==2025.9.1 loguru==0.8.0 meteorjson==3.13.0 \
    msgspec==0.23.0 openai==2.8.0 opentelemetry-api==1.46.2 partial-json-parser==0.2.1.1.post7 \
    pybase64==1.5.3 pydantic==2.14.4 pydantic-core==2.50.5 python-multipart==0.0.37 pyzmq==27.3.0 \
    referencing==0.37.0 rpds-py==2026.9.1 setproctitle==1.3.8 sniffio==1.3.1 starlette==1.11.2 \
    typing-extensions==4.16.0 typing-inspection==0.4.5 uvicorn==0.58.0 zstandard==0.26.0 \
    cffi==2.0.0 pycparser==2.23 soundfile==0.13.1

echo 'from sgl_kernel.flash_attn import *' > "$site/sgl_fa3.py"
# A kernel for Blackwell alone, whose module imports the CUTLASS DSL (90 MB) on any GPU.
cat > "$site/sglang/kernels/ops/gemm/cutedsl_dual_gemm.py" <<'END'
from unittest.mock import sentinel as DualGemmQuantMode
MAX_DUAL_GEMM_DECODE_TOKENS, can_use_dual_gemm = 0, lambda *_: False
END
"${PYTHON:-python3}" "$(dirname "$0")/hopper_only.py" "$site/sgl_kernel/flash_ops.abi3.so"
# Unused here: launchers tied to the packing interpreter, and others' kernels.
(cd "$site" && rm -rf bin sgl_kernel/sm100 sgl_kernel/flashmla_ops.* sgl_kernel/infllm_ops.*)

rm -f "$out"/sglang[0-9][0-9]
tar -C "$site" -c . | zstd -3 --long=27 | split -b 60MB -d - "$out/sglang"
(cd "$out" && sha256sum sglang[0-9][0-9] > sglang.sha256 && du -ch sglang[0-9][0-9])
