#!/bin/sh
# Build the environment in which SGLang 1.0.1's loader and its server run without a GPU.
# Needs x86-64 Linux and Python 3.11 (PYTHON chooses the interpreter).
#
#     sh tests/oracles/sglang/setup.sh DIR
#     KVCALIB_SGLANG_PYTHON=DIR/bin/python pytest tests/engines/test_sglang_differential.py
set -eu
target=${1:?usage: setup.sh DIR}
"${PYTHON:-python3}" -m venv "$target"
python=$target/bin/python

# SGLang's own torch pin is for its compiled kernels, which the oracle leaves out.
"$python" -m pip install --quiet --no-compile torch==2.13.0

# transformers, tokenizers and compressed-tensors are at the versions that SGLang pins.
"$python" -m pip install --quiet --no-compile --no-deps sglang==1.0.1 \
    transformers==5.19.0 tokenizers==0.23.2 compressed-tensors==0.18.0 \
    annotated-doc==0.0.7 annotated-types==0.8.0 anyio==4.16.0 certifi==2026.10.19.post1 \
    charset-normalizer==3.5.3 click==8.5.1 einops==0.8.2 h11==0.16.0 httpcore==1.0.9 \
    httpx==0.29.0 huggingface_hub==1.33.0 idna==3.22 loguru==0.8.0 markdown-it-py==4.4.0 \
    mdurl==0.1.2 msgspec==0.23.0 numpy==2.4.6 packaging==26.4 pillow==12.3.0 psutil==7.2.2 \
    pybase64==1.5.3 pydantic==2.14.4 pydantic_core==2.50.5 Pygments==2.21.1 PyYAML==6.0.5 \
    pyzmq==27.3.0 regex==2026.12.23 requests==2.34.2 rich==15.0.0 safetensors==0.8.0 \
    shellingham==1.5.4 tqdm==4.70.2 typer==0.29.5 typing-inspection==0.4.5 urllib3==2.8.1

# For the server, which on_cpu/ lets run without a GPU.
"$python" -m pip install --quiet --no-compile --no-deps aiohappyeyeballs==2.7.1 aiohttp==3.14.5 \
    aiosignal==1.4.0 attrs==26.2.0 blake3==1.0.12 dill==0.4.1 distro==1.9.0 fastapi==0.170.9 \
    frozenlist==1.8.0 jiter==0.21.0 meteorjson==3.13.0 multidict==7.3.0 openai==2.8.0 \
    opentelemetry-api==1.46.2 propcache==0.5.4 python-multipart==0.0.37 setproctitle==1.3.8 \
    sniffio==1.3.1 starlette==1.11.2 uvicorn==0.58.0 uvloop==0.24.0 xxhash==4.1.0 yarl==1.25.1 \
    gguf==0.19.0 jsonschema==4.26.0 jsonschema-specifications==2025.9.1 referencing==0.37.0 \
    partial-json-parser==0.2.1.1.post7 prometheus_client==0.27.0 rpds-py==2026.9.1 \
    sentencepiece==0.2.1 zstandard==0.26.0

# With no jobs, this checks the imports and compiles the modules that they need.
env -u PYTHONDONTWRITEBYTECODE "$python" "$(dirname "$0")/load.py" </dev/null
