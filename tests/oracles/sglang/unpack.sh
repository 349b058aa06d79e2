#!/bin/sh
# Unpack what pack.sh wrote, on a GPU host without network.
#
#     sh tests/oracles/sglang/unpack.sh PARTS DIR
#     . DIR/env.sh && python3 -m sglang.launch_server --model-path CHECKPOINT --host 127.0.0.1
#
# Nothing is installed: DIR/site shadows the host's packages only where env.sh is sourced.
set -eu
parts=${1:?usage: unpack.sh PARTS DIR}
mkdir -p "${2:?usage: unpack.sh PARTS DIR}/site"
dir=$(cd "$2" && pwd)

python3 - <<'END'
from importlib.util import find_spec
needed = """aiohttp attrs einops httpx huggingface_hub ninja numba numpy packaging PIL
prometheus_client psutil pyarrow pynvml regex requests safetensors scipy sentencepiece tiktoken
tokenizers torch torchvision tqdm triton typer uvloop xxhash yaml"""
if missing := [name for name in needed.split() if not find_spec(name)]:
    raise SystemExit(f"this host lacks {', '.join(missing)}: add them to pack.sh")
END

(cd "$parts" && sha256sum --quiet -c sglang.sha256)
cat "$parts"/sglang[0-9][0-9] | python3 -c '
import pyarrow, shutil, sys
shutil.copyfileobj(pyarrow.CompressedInputStream(sys.stdin.buffer, "zstd"), sys.stdout.buffer)
' | tar -x -C "$dir/site"

cat > "$dir/env.sh" <<END
export PYTHONPATH="$dir/site\${PYTHONPATH:+:\$PYTHONPATH}"
export SGLANG_CACHE_DIR="$dir/cache" TRITON_CACHE_DIR="$dir/cache/triton"
# SGLang compiles kernels as it starts, and would take a wrapper of nvcc for the toolkit.
[ ! -x /usr/local/cuda/bin/nvcc ] || export CUDA_HOME="\${CUDA_HOME:-/usr/local/cuda}"
export DO_NOT_TRACK=1 HF_HUB_OFFLINE=1
export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
export SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK=1 SGLANG_ENABLE_JIT_DEEPGEMM=0  # see pack.sh
export SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND=python  # the Rust one is built for a newer torch
END
