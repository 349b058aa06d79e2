"""The files of a checkpoint that have a fixed name."""

import re

CONFIG = "config.json"
SIDE_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
RECORD = "kvcalib.json"
CARD = "README.md"
LONE_SHARD = "model.safetensors"
SCALE_SHARD = "model-kv-scales.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
CHAT_TEMPLATES = "additional_chat_templates"

# SGLang's --quantization-param-path files. One file serves one tensor-parallel size.
SGLANG_SCALES = {tp: f"kv_cache_scales.tp{tp}.json" for tp in (1, 2, 4, 8)}

# JSON files that bear on the cache, read whenever a checkpoint is opened.
DOCUMENTS = (CONFIG, SIDE_CONFIG, INDEX, *SGLANG_SCALES.values())

# Mistral's own format, which vLLM prefers to the Hugging Face files beside it.
MISTRAL_PARAMS = "params.json"
MISTRAL_NATIVE = ("consolidated.safetensors", "consolidated.safetensors.index.json", MISTRAL_PARAMS)

# Each holds a tokenizer's vocabulary.
VOCABULARIES = (
    "qwen.tiktoken",
    "sentencepiece.bpe.model",
    "spiece.model",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.model.v3",
    "vocab.json",
    "vocab.txt",
)

# The record, and the usual names of a model's tokenizer, processor and licence files.
COMPANIONS = (
    RECORD,
    *VOCABULARIES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "quant_config.json",
    "quantize_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "LICENSE",
    "LICENSE.md",
    "LICENSE.txt",
    "LICENSE-CODE",
    "LICENSE-MODEL",
    "LICENCE",
    "MODEL_LICENSE",
    "NOTICE",
    "NOTICE.md",
    "NOTICE.txt",
    CARD,
    "USE_POLICY.md",
)

# Less usual names that are a model's by convention. Good enough to copy a file, not to delete one.
OTHER_COMPANIONS = re.compile(
    r"\.gitattributes|quantization_config\.json|tokenizer\.model\.v\d\w*|[\w.-]+\.tiktoken"
    r"|(modeling|configuration|tokenization|(image_|video_)?processing)_\w+\.py"
    r"|([A-Z_]*(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)[A-Z\d_-]*|[Ll]icen[cs]e|Notice)"
    r"(\.(md|txt|pdf))?"
)

# Configs whose `auto_map` may name the model's own Python files.
AUTO_MAPS = (CONFIG, "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")

# Each lists the shards of one copy of the weights.
INDEXES = (INDEX, "consolidated.safetensors.index.json", "pytorch_model.bin.index.json")

# What loaders read as part of a checkpoint, and would be stale beside another.
FIXED_NAMES = (
    *DOCUMENTS,
    *(file for file in COMPANIONS if file != CARD),
    *MISTRAL_NATIVE,
    *INDEXES,
    LONE_SHARD,
    "pytorch_model.bin",
    ADAPTER_CONFIG,
)
