"""The files of a checkpoint that have a fixed name."""

CONFIG = "config.json"
SIDE_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
RECORD = "kvcalib.json"
CARD = "README.md"
NEXT_RECORD = ".kvcalib.json.next"  # for the moment in which a verdict is added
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

# The record, and the usual names of a model's tokenizer, processor and licence files.
COMPANIONS = (
    RECORD,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    "qwen.tiktoken",
    "special_tokens_map.json",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.model.v3",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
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
    NEXT_RECORD,
    LONE_SHARD,
    "pytorch_model.bin",
    ADAPTER_CONFIG,
    "quant_config.json",
)
