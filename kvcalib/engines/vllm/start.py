"""vLLM's start-up, step by step, as far as it gets."""

from dataclasses import replace

from kvcalib.cache_format import CacheDtype
from kvcalib.checkpoint.contents import Checkpoint
from kvcalib.engines.launch import SKIP_FLAG, Launch, is_release
from kvcalib.engines.startup import LoadFailure
from kvcalib.findings import DEFAULT_CACHE, Code, Finding
from kvcalib.scales import LayerScales

from .backends import Choice, flash_version_of, needs_of
from .launch import cache_dtype, check_dtype, model_dtype_of, serve_command
from .line_failures import line_failures
from .loading import architecture_of, load_scales
from .packing import packing_failures
from .quantization import Quantization, read_quantization
from .release import NAME, Backend, Release
from .weights import (
    check_buildable,
    check_vision_tower,
    check_weights,
    needs_text_only,
)


class Start:
    """After `run`, each attribute holds what vLLM had settled when it started or raised.

    If the launch names no cache, the command is kvcalib's own, and gets the flags that an fp8 cache
    needs: some in `launch`, and the rest in `added`.
    """

    def __init__(self, release: Release, checkpoint: Checkpoint, launch: Launch) -> None:
        self.release, self.checkpoint, self.launch = release, checkpoint, launch
        self.architecture = architecture_of(release, checkpoint, launch)
        self.is_own_command = launch.kv_cache_dtype is None
        self.added: dict[str, object] = {}
        by_type = checkpoint.decoder.windowed if "sliding_window" in launch.skip_types else []
        self.skipped = {*launch.skip_layers, *by_type}
        self.model_dtype = model_dtype_of(checkpoint.decoder, launch)
        self.cache = cache_dtype(launch.kv_cache_dtype or "fp8", self.model_dtype)
        self.text_only = launch.is_on("--language-model-only")
        self.flat_tower = needs_text_only(checkpoint, self.architecture)
        needs = needs_of(checkpoint, self.architecture, self.text_only or self.flat_tower)
        here, b200 = release.selectors[launch.gpu], release.selectors["b200"]
        self.choice = Choice(launch.gpu, here, needs, b200, release.flash_attention_4)
        self.fp8_layers: set[int] = set()  # beside another format, under a recipe
        self.quantization = Quantization()
        self.packing_failure: LoadFailure | None = None  # in the release that was read
        self.refuses_line = False
        self.backend: Backend | None = None
        self.layers: tuple[LayerScales, ...] = ()
        self.findings: list[Finding] = []

    def run(self) -> None:
        try:
            self._read_line()
            self._read_config()
            self._build_model()
            self.backend = self._choose_backend()
            self._adapt_to(self.backend)
            self._load_weights(self.backend)
        except LoadFailure as failure:
            is_guess = failure.code is Code.BACKEND_UNSUPPORTED and not self.architecture.modelled
            proviso = ", unless its class for this model brings a backend" if is_guess else ""
            self.findings.append(failure.finding(NAME, proviso))

    def _read_line(self) -> None:
        """Another release may have other flags, and one that is started speaks for itself."""
        release, launch = self.release, self.launch
        if is_release(launch.version or release.version, release.version) and not launch.observing:
            command = serve_command(self.checkpoint, launch, {})
            for failure in line_failures(release, self.checkpoint, command):
                self.refuses_line = True
                raise failure

    def _read_config(self) -> None:
        self.quantization = read_quantization(self.checkpoint, self.architecture)
        self.findings += check_weights(self.checkpoint, self.quantization, self.architecture)
        auto = CacheDtype.FP8_E4M3 if self.architecture.backend else self.quantization.auto
        if self.is_own_command and not auto:
            self.launch = replace(self.launch, kv_cache_dtype="fp8")
        flag = self.launch.kv_cache_dtype or "auto"
        self.cache = cache_dtype(flag, auto or self.model_dtype)
        if recipe := self.release.cache_recipes.get(flag):
            self._follow_recipe(flag, CacheDtype(recipe[0]))
        if self.skipped >= self.checkpoint.decoder.attention.keys():
            self.cache, self.skipped = self.model_dtype, set()
        check_dtype(self.checkpoint.decoder, self.model_dtype)

    def _follow_recipe(self, name: str, without_window: CacheDtype) -> None:
        """config/cache.py: KV_CACHE_DTYPE_RECIPES. Each gives fp8 to the layers with a window."""
        decoder, self.cache = self.checkpoint.decoder, without_window
        if "sliding_window" in self.launch.skip_types:
            reason = f"{name} sets the cache of layers with a window, so they cannot be skipped"
            raise LoadFailure(reason, f"Take sliding_window out of {SKIP_FLAG}.")
        self.fp8_layers = set(decoder.windowed) - self.skipped
        if self.fp8_layers | self.skipped >= decoder.attention.keys():
            self.cache, self.fp8_layers = CacheDtype.FP8_E4M3, set()

    def _build_model(self) -> None:
        check_buildable(self.checkpoint, self.quantization, self.architecture, self.launch.tp)
        weights = self.checkpoint, self.quantization, self.model_dtype, self.launch.tp
        self.packing_failure = next(packing_failures(self.release, *weights), None)
        if self.packing_failure and self.release.is_read:
            raise self.packing_failure
        if self.flat_tower:
            self.findings.append(check_vision_tower(self.is_own_command or self.text_only))
            self.added["--language-model-only"] = not self.text_only

    def _choose_backend(self) -> Backend:
        launch, needs = self.launch, self.choice.needs
        if own := self.architecture.backend:
            if launch.backend not in (None, own.name):
                return Backend(str(launch.backend))
            if not self.cache.startswith("fp8"):
                raise LoadFailure(f"{own.name} takes only an fp8 cache", DEFAULT_CACHE)
            return own
        more = {
            "per_head": self.quantization.per_head,
            "float32": self.model_dtype is CacheDtype.FLOAT32,
        }
        needs = replace(
            needs,
            features=needs.features | {name for name, needed in more.items() if needed},
            cache=self.cache,
            float16=self.model_dtype is CacheDtype.FLOAT16 and not self.is_own_command,
            flash_version=flash_version_of(serve_command(self.checkpoint, launch, {})),
            flag=launch.kv_cache_dtype,
        )
        self.choice = replace(self.choice, needs=needs)
        if self.is_own_command and needs.alibi and launch.gpu == "h100":  # its own choice raises
            self.launch = replace(launch, backend=launch.backend or "TRITON_ATTN")
        backend = self.choice.select(self.launch.backend)
        if self.fp8_layers:
            self.findings += self.choice.check_fp8_layers(backend, self.launch.backend)
        return backend

    def _adapt_to(self, backend: Backend) -> None:
        if backend.own_cache and self.cache.is_fp8:
            self.cache = CacheDtype(backend.own_cache)
        is_float16 = self.model_dtype is CacheDtype.FLOAT16
        if self.is_own_command and is_float16 and backend.needs_bfloat16:
            self.added["--dtype"] = self.model_dtype = CacheDtype.BFLOAT16
        self.findings += self.choice.check_first_request(backend)

    def _load_weights(self, backend: Backend) -> None:
        layers, dtype, tp = self.checkpoint.decoder.attention, self.model_dtype, self.launch.tp
        caches = {n: dtype if n in self.skipped else self.cache for n in layers}
        caches |= dict.fromkeys(self.fp8_layers, CacheDtype.FP8_E4M3)
        model = self.checkpoint, self.architecture, self.quantization
        self.layers = load_scales(*model, tp, dtype, caches)
        in_16_bits = (s for s in self.layers if not caches[s.layer].is_quantised)
        self.findings += self.choice.check_16_bit_layers(backend, in_16_bits)
