"""The files of a checkpoint that have a fixed name."""

CONFIG = "config.json"
SIDE_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
RECORD = "kvcalib.json"
LONE_SHARD = "model.safetensors"
SCALE_SHARD = "model-kv-scales.safetensors"

# SGLang's --quantization-param-path files. One file serves one tensor-parallel size.
SGLANG_SCALES = {tp: f"kv_cache_scales.tp{tp}.json" for tp in (1, 2, 4, 8)}

# JSON files that bear on the cache, read whenever a checkpoint is opened.
DOCUMENTS = (CONFIG, SIDE_CONFIG, INDEX, *SGLANG_SCALES.values())

# Mistral's own format, which vLLM prefers to the Hugging Face files beside it.
MISTRAL_NATIVE = ("consolidated.safetensors", "consolidated.safetensors.index.json", "params.json")

# What else an output keeps of a hub repository.
COMPANIONS = (
    RECORD,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tekken.json",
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
    "LICENSE-MODEL",
    "NOTICE",
    "NOTICE.md",
    "README.md",
    "USE_POLICY.md",
)
