def process_weights_after_loading(model):
    """As Kimi K3 and FlashInfer do, a layer keeps a copy of the scale that it starts with."""
    for layer in model.modules():
        for kind in "qkv":
            setattr(layer, f"_{kind}_scale", getattr(layer, f"{kind}_scale").clone())
        layer.kept = layer.k_scale.clone()
