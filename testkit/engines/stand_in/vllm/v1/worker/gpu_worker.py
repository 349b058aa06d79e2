class Worker:
    def load_model(self):
        self.vllm_config.compilation_config.static_forward_context = self.load()
