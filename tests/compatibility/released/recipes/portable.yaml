# One checkpoint whose scales both vLLM and SGLang load.
#   kvcalib calibrate MODEL -o DIR --recipe portable
engine: [vllm, sglang]
