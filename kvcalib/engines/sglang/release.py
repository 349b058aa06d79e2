"""The SGLang release that is modelled."""

NAME = "sglang"
MODELLED = "1.0.1"
