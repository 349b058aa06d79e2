"""As load.py, but also saves each checkpoint's fused QKV matrices as vLLM ends up with them.

Those of CHECKPOINT_DIR go into the file CHECKPOINT_DIR.vllm, for `torch.load`.
"""

import load

KERNELS = {
    "int8": "CutlassInt8",
    "nvfp4": "MarlinNvFp4",
    "mxfp4": "MarlinMxFp4",
    "mxfp8": "MarlinMxfp8",
}
install_platform = load.install_platform


def install_and_watch():
    install_platform()
    import torch
    from vllm.model_executor import model_loader
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization import auto_gptq
    from vllm.platforms import PlatformEnum

    accept = classmethod(lambda *args, **kwargs: (True, None))
    inert = {"is_supported": accept, "can_implement": accept}
    inert["process_weights_after_loading"] = lambda self, layer: None
    for kind, prefix in KERNELS.items():
        base = next(each for name, each in vars(linear).items() if name.startswith(prefix))
        for name, method in inert.items():
            setattr(base, name, method)
        linear.register_linear_kernel(base, PlatformEnum.OOT, kind)
    auto_gptq.verify_marlin_supported = lambda *args, **kwargs: None
    get_model = model_loader.get_model

    def get_and_save(vllm_config):
        model = get_model(vllm_config=vllm_config)
        fused = {name: p.data for name, p in model.named_parameters() if ".qkv_proj." in name}
        torch.save(fused, f"{vllm_config.model_config.model}.vllm")
        return model

    model_loader.get_model = get_and_save


if __name__ == "__main__":
    load.install_platform = install_and_watch
    load.main()
