"""With this folder and its parent on PYTHONPATH, the real SGLang serves on a CPU."""

import sys

import stand_ins


class BeforeSglang:
    """Helper processes that never import SGLang are spared the import of torch."""

    is_due = True

    def find_spec(self, name, path, target=None):
        if name == "sglang" and self.is_due:
            self.is_due = False
            stand_ins.install_to_serve()


sys.meta_path.insert(0, BeforeSglang())
