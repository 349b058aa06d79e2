# Launch lines from the engines' public recipes, less the command and the model. `from` is a file in
# a GitHub repository: vllm-project/recipes, vllm-project/vllm, sgl-project/sglang or
# sgl-project/sgl-cookbook. `config` is the file after --config. Shell variables are given values.
# A line that names no cache is given fp8. `environment` is a variable that the recipe sets to 1.
# `codes` are the errors and doubts that the line must get, on a tiny model of that family.
vllm:
  - from: recipes/DeepSeek/DeepSeek-V3.md
    model: deepseek-v3
    line: --trust-remote-code --tensor-parallel-size 8 --enable_expert_parallel
  - from: recipes/GLM/GLM.md
    model: glm-4.5
    line: --tensor-parallel-size 4 --speculative-config.method mtp
      --speculative-config.num_speculative_tokens 1 --tool-call-parser glm47
      --reasoning-parser glm45 --enable-auto-tool-choice
  - from: recipes/Llama/Llama3.3-70B.md
    model: llama-3
    line: --tensor-parallel-size 1 --max-num-seqs 512 --max-model-len 10240
    config: &hopper
      kv-cache-dtype: fp8
      async-scheduling: true
      no-enable-prefix-caching: true
      max-num-batched-tokens: 8192
  - from: recipes/Llama/Llama3.3-70B.md
    model: llama-3
    gpu: b200
    line: --tensor-parallel-size 1 --max-num-seqs 512 --max-model-len 10240
    config:
      <<: *hopper
      compilation-config: '{"pass_config": {"enable_fi_allreduce_fusion": true,
        "enable_attn_fusion": true, "enable_noop": true}}'
    codes: [load-failure]
  - from: recipes/Llama/Llama4-Scout.md
    model: llama-4
    line: --tensor-parallel-size 1 --max-num-seqs 512 --max-model-len 10240
    config: *hopper
  - from: recipes/Qwen/Qwen3-Coder-480B-A35B.md
    model: qwen3-moe
    line: --enable-expert-parallel --data-parallel-size 8 --enable-auto-tool-choice
      --tool-call-parser qwen3_coder
  - from: recipes/Qwen/Qwen3-Next.md
    model: qwen3-next
    line: >-
      --tokenizer-mode auto --gpu-memory-utilization 0.8
      --speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'
      --tensor-parallel-size 4 --no-enable-chunked-prefill
  - from: recipes/Qwen/Qwen3.5.md
    model: qwen3.5
    line: -dp 8 --enable-expert-parallel --language-model-only --reasoning-parser qwen3
      --enable-prefix-caching
  - from: recipes/Qwen/Qwen3.5.md
    model: qwen3.5
    environment: VLLM_ALLOW_LONG_MAX_MODEL_LEN
    line: >-
      --hf-overrides '{"text_config": {"rope_parameters": {"mrope_interleaved": true,
      "mrope_section": [11, 11, 10], "rope_type": "yarn", "rope_theta": 10000000,
      "partial_rotary_factor": 0.25, "factor": 4.0, "original_max_position_embeddings": 262144}}}'
      --max-model-len 1010000
  - from: recipes/Qwen/Qwen3-VL.md
    model: qwen3-vl
    line: --tensor-parallel-size 8 --limit-mm-per-prompt.video 0 --mm-encoder-tp-mode data
      --mm-processor-cache-type shm --async-scheduling --gpu-memory-utilization 0.95
  - from: recipes/Qwen/Qwen3-VL.md
    model: qwen3-vl
    line: --tensor-parallel-size 8 --mm-encoder-tp-mode data --quantization fp8
      --mm-processor-cache-type shm --async-scheduling
    codes: [load-failure]
  - from: recipes/MiniMax/MiniMax-M2.md
    model: minimax-m2
    line: >-
      --tensor-parallel-size 4 --tool-call-parser minimax_m2
      --reasoning-parser minimax_m2_append_think --enable-auto-tool-choice
      --compilation-config '{"cudagraph_mode": "PIECEWISE"}'
  - from: recipes/moonshotai/Kimi-K2.md
    model: deepseek-v3
    line: --trust-remote-code --tokenizer-mode auto --tensor-parallel-size 8
      --pipeline-parallel-size 2 --dtype bfloat16 --quantization fp8 --max-model-len 2048
      --max-num-seqs 1 --max-num-batched-tokens 1024 --enable-chunked-prefill
      --disable-log-requests --kv-cache-dtype fp8
  - from: recipes/moonshotai/Kimi-K2.md
    model: deepseek-v3
    line: --headless --data-parallel-start-rank 8 --port 8000 --served-model-name kimi-k2
      --trust-remote-code --data-parallel-size 16 --data-parallel-size-local 8
      --data-parallel-address 127.0.0.1 --data-parallel-rpc-port 13345 --enable-expert-parallel
      --max-num-batched-tokens 8192 --max-num-seqs 256 --gpu-memory-utilization 0.85
      --enable-auto-tool-choice --tool-call-parser kimi_k2
  - from: recipes/OpenAI/GPT-OSS.md
    model: gpt-oss
    line: --tensor_parallel_size 8 --max-model-len 131072 --max-num-batched-tokens 10240
      --max-num-seqs 128 --gpu-memory-utilization 0.85 --no-enable-prefix-caching
    codes: [scales-ruled-out]
  - from: recipes/Mistral/Ministral-3-Instruct.md
    model: ministral-3
    line: --tokenizer_mode mistral --config_format mistral --load_format mistral
      --enable-auto-tool-choice --tool-call-parser mistral
    codes: [load-failure]
  - from: recipes/Google/Gemma4.md
    model: gemma-4
    line: --max-model-len 16384 --enable-auto-tool-choice --reasoning-parser gemma4
      --tool-call-parser gemma4
    codes: [unmodelled-architecture, unmodelled-setting]
  - from: recipes/Google/Gemma4.md
    model: gemma-4
    line: --max-model-len 8192 --limit-mm-per-prompt image=4,audio=1
    codes: [load-failure]
  - from: vllm/docs/features/context_extension.md
    model: qwen3
    line: >-
      --hf-overrides '{"rope_parameters": {"factor": 4.0, "original_max_position_embeddings": 32768,
      "rope_theta": 1000000, "rope_type": "yarn"}}' --max-model-len 131072
    codes: [load-failure]
  - from: vllm/docs/serving/expert_parallel_deployment.md
    model: deepseek-v3
    line: --all2all-backend deepep_low_latency --tensor-parallel-size 1 --enable-expert-parallel
      --data-parallel-size 16 --data-parallel-size-local 8 --data-parallel-address 127.0.0.1
      --data-parallel-rpc-port 13345 --api-server-count=8
  - from: recipes/NVIDIA/Nemotron-3-Nano-30B-A3B.md
    model: nemotron-3
    line: --trust-remote-code --async-scheduling --kv-cache-dtype fp8 --tensor-parallel-size 1
  - from: recipes/GLM/GLM5.md
    model: glm-5
    line: --tensor-parallel-size 8 --speculative-config.method mtp
      --speculative-config.num_speculative_tokens 3 --tool-call-parser glm47
      --reasoning-parser glm45 --enable-auto-tool-choice --served-model-name glm-5-fp8
  - from: recipes/moonshotai/Kimi-K2-Think.md
    model: deepseek-v3
    line: --tensor-parallel-size 8 --decode-context-parallel-size 8 --enable-auto-tool-choice
      --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 --trust-remote-code
    codes: [unmodelled-flag]
  - from: recipes/Qwen/Qwen3.md
    model: qwen3-moe
    gpu: mi300x
    line: --trust-remote-code -tp 4 --disable-log-requests --swap-space 32
      --distributed-executor-backend mp --max-num-batched-tokens 32768 --max-model-len 32768
      --no-enable-prefix-caching --gpu-memory-utilization 0.8
    codes: [load-failure]
  - from: recipes/MiniMax/MiniMax-M2.5.md
    model: minimax-m2
    line: --tensor-parallel-size 4 --tool-call-parser minimax_m2
      --reasoning-parser minimax_m2_append_think --enable-auto-tool-choice --trust-remote-code
  - from: recipes/Qwen/Qwen2.5-VL.md
    model: qwen2.5-vl
    line: >-
      --host 0.0.0.0 --port 8000 --tensor-parallel-size 4 --mm-encoder-tp-mode data
      --limit-mm-per-prompt '{"image":2,"video":0}'
  - from: recipes/DeepSeek/DeepSeek-V3_2.md
    model: deepseek-v3.2
    line: --tensor-parallel-size 8 --tokenizer-mode deepseek_v32 --tool-call-parser deepseek_v32
      --reasoning-parser deepseek_v3
sglang:
  - from: sglang/docs/basic_usage/deepseek_v3.md
    model: deepseek-v3
    line: --speculative-algorithm EAGLE --trust-remote-code --tp 8
    codes: [unmodelled-setting]
  - from: sglang/docs/basic_usage/deepseek_v3.md
    model: deepseek-v3
    line: --enable-dp-attention --tp 8 --dp 8
    codes: [load-failure]
  - from: sglang/docs/basic_usage/glm45.md
    model: glm-4.5
    line: --tp-size 8 --tool-call-parser glm45 --reasoning-parser glm45
      --speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1
      --speculative-num-draft-tokens 4 --mem-fraction-static 0.9 --served-model-name glm-4.6-fp8
      --enable-custom-logit-processor
    codes: [load-failure]
  - from: sglang/docs/basic_usage/qwen3.md
    model: qwen3-next
    line: --tp 4 --speculative-num-steps 3 --speculative-eagle-topk 1
      --speculative-num-draft-tokens 4 --speculative-algo NEXTN
  - from: sglang/docs/basic_usage/minimax_m2.md
    model: minimax-m2
    line: --tp-size 8 --ep-size 8 --tool-call-parser minimax-m2
      --reasoning-parser minimax-append-think --host 0.0.0.0 --trust-remote-code --port 8000
      --mem-fraction-static 0.85
  - from: sglang/docs/basic_usage/llama4.md
    model: llama-4
    line: --speculative-algorithm EAGLE3
      --speculative-draft-model-path nvidia/Llama-4-Maverick-17B-128E-Eagle3
      --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4
      --trust-remote-code --tp 8 --context-length 1000000
    codes: [unmodelled-flag]
  - from: sglang/docs/basic_usage/llama4.md
    model: llama-4
    line: --port 30000 --tp 8 --mem-fraction-static 0.8 --context-length 65536
  - from: sglang/docs/basic_usage/gpt_oss.md
    model: gpt-oss
    line: --tool-server demo --tp 2
  - from: sgl-cookbook/docs/autoregressive/Llama/Llama3.1.md
    model: llama-3
    line: --tool-call-parser llama3 --tp 8
  - from: sgl-cookbook/docs/autoregressive/Qwen/Qwen3.md
    model: qwen3-moe
    line: --reasoning-parser qwen3 --tool-call-parser qwen3_coder --tp 8 --host 0.0.0.0 --port 8000
  - from: sglang/docs/basic_usage/qwen3_vl.md
    model: qwen3-vl
    line: --host 0.0.0.0 --port 30000 --trust-remote-code --tp-size 8 --enable-cache-report
      --log-level info --max-running-requests 64 --mem-fraction-static 0.65
      --chunked-prefill-size 8192 --attention-backend fa3 --mm-attention-backend fa3
      --enable-metrics
  - from: sglang/docs/basic_usage/qwen3_5.md
    model: qwen3.5
    line: --tp 8 --trust-remote-code --reasoning-parser qwen3 --tool-call-parser qwen3_coder
  - from: sgl-cookbook/docs/autoregressive/GLM/GLM-4.7.md
    model: glm-4.5
    line: --reasoning-parser glm47 --tool-call-parser glm47 --tp 8 --host 0.0.0.0 --port 8000
    codes: [load-failure]
