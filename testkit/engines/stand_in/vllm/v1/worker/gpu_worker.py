from types import SimpleNamespace

from vllm.model_executor.model_loader import base_loader


class Worker:
    def load_model(self):
        self.vllm_config.compilation_config.static_forward_context = layers = self.load()
        base_loader.process_weights_after_loading(SimpleNamespace(modules=layers.values))
