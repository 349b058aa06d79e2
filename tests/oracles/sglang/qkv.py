"""As load.py, but also saves each checkpoint's fused QKV matrices as SGLang ends up with them.

Those of the folder MODEL go into the file MODEL.sglang, for `torch.load`.
"""

import load
import stand_ins

install = stand_ins.install


def install_and_watch():
    install()
    import torch
    from sglang.srt import model_loader

    get_model = model_loader.get_model

    def get_and_save(*, model_config, **others):
        model = get_model(model_config=model_config, **others)
        fused = {name: p.data for name, p in model.named_parameters() if ".qkv_proj." in name}
        torch.save(fused, f"{model_config.model_path}.sglang")
        return model

    model_loader.get_model = get_and_save


if __name__ == "__main__":
    stand_ins.install = install_and_watch
    load.main()
