"""Every option, once. Flags, recipes and Python calls all fill these models."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from os import PathLike, fsencode, fspath
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError
from pydantic.fields import FieldInfo

from kvcalib.cache_format import TARGET_CACHES, CacheDtype
from kvcalib.errors import OptionError
from kvcalib.findings import Code

T = TypeVar("T")
Source = str | Path
# A path or a hub id; or, from Python, a list of rows or a `datasets.Dataset`.
DataSource = str | Iterable[Any]

DEFAULT_LENGTH = 2048
HELD_OUT_SAMPLES = 16
TESTED_ON_GPU, TESTED_ON_CPU = 131_072, 8192  # the longest row that a check runs unasked
MAX_KL = 0.05
TASK_MARGIN = 0.05
GPUS = ("h100", "a100", "l40s", "b200", "mi300x")
_WAIVABLE = sorted(code.value for code in Code if {"doubt", "warning"} & set(code.severities))


@dataclass(frozen=True)
class Flag:
    """How an option shows in --help. Without `names`, the flag is named after the field."""

    panel: Literal["Output", "Data", "Scales", "Engine", "Verdict", "Running"]
    help: str
    metavar: str | None = None
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Argument:
    """An option that is given by its place."""

    help: str


@dataclass(frozen=True)
class Expects:
    """Completes "Give ..." when a value is refused."""

    text: str


def _name(value: Any) -> Any:
    """An empty path would mean the current folder, and the system takes none with a NUL."""
    if not isinstance(value, str | PathLike) or not fspath(value) or b"\0" in fsencode(value):
        raise ValueError(value)
    return value


def _names(value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(fspath(_name(item)) for item in values)


def _waivable_codes(value: Any) -> tuple[str, ...]:
    if not set(codes := _names(value)) <= set(_WAIVABLE):
        raise ValueError(value)
    return codes


def _data_sources(value: Any) -> tuple[DataSource, ...]:
    """Names, or rows in memory: a list of dictionaries is one source, and so is a Dataset."""
    is_list = isinstance(value, list | tuple)
    values = value if is_list and not any(type(item) is dict for item in value) else [value]
    return tuple(_names(item)[0] if isinstance(item, str | PathLike) else item for item in values)


def _words(value: Any) -> tuple[str, ...]:
    """The usual refusal would show the value, and a launch line may hold a key."""
    is_list = isinstance(value, list | tuple)
    if is_list and all(isinstance(word, str | int | float | PathLike) for word in value):
        words = tuple(map(str, value))
        if not any("\0" in word for word in words):
            return words
    raise OptionError("engine-args is not a list of words.", 'Give one such as ["-tp", "2"].')


def _gpu(value: Any) -> str:
    """An H200 is an H100 with more memory."""
    if (name := str(value).lower().replace("h200", "h100")) not in (*GPUS, "auto"):
        raise ValueError(value)
    return name


def _as_given(value: Any) -> Any:
    """What a path names is checked where it is opened, with a message that suits it."""
    if not isinstance(value, str | PathLike):
        raise ValueError(value)
    return value


def _one_of(*choices: str) -> Expects:
    return Expects(f"one of {', '.join(choices)}")


Count = Annotated[int, Field(strict=True, ge=1), Expects("a whole number of at least 1")]
Index = Annotated[int, Field(strict=True, ge=0), Expects("a whole number of at least 0")]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Switch = Annotated[bool, BeforeValidator(bool)]
Text = Annotated[str, Field(strict=True, min_length=1), Expects("text")]
Location = Annotated[Source, PlainValidator(_as_given), Expects("a path or a name")]
Name = Annotated[Source, PlainValidator(_name), Expects("a name")]
Names = Annotated[tuple[str, ...], PlainValidator(_names), Expects("a name or a list of names")]
Model = Annotated[Location, Argument("A folder, or a Hugging Face model id.")]


class Options(BaseModel):
    """A value of None leaves an option at its default. A wrong one raises OptionError."""

    # Each command builds only the validators that it uses.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def __init__(self, **values: Any) -> None:
        if unknown := values.keys() - self.public().keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        try:
            super().__init__(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            raise self._refusal(name, values.get(name)) from None

    @classmethod
    def public(cls) -> dict[str, FieldInfo]:
        """The options that users give, under the names that they use."""
        fields = {field.alias or name: field for name, field in cls.model_fields.items()}
        return {name: f for name, f in fields.items() if marker(f, Flag) or marker(f, Argument)}

    @classmethod
    def _refusal(cls, name: str, value: object) -> Exception:
        if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
            value = ", ".join(value)
        plain = isinstance(value, str | int | float | None)
        shown = f"{value!r:.80}" if plain else type(value).__name__
        expects = marker(cls.public()[name], Expects) or Expects("another value")
        return OptionError(f"{name.replace('_', '-')} is {shown}.", f"Give {expects.text}.")


class DataOptions(Options):
    """Which rows run through the model."""

    data: Annotated[
        tuple[DataSource, ...],
        PlainValidator(_data_sources),
        Expects("a name, a list of names, a list of rows or a Dataset"),
        Flag(
            "Data",
            "File, folder, glob or hub OWNER/NAME[:CONFIG[:SPLIT]]; repeatable. Default: built in.",
            "SOURCE",
        ),
    ] = ()
    text_column: Annotated[
        Text | None, Expects("text"), Flag("Data", "The text's field, or a dotted path.", "NAME")
    ] = None
    samples: Annotated[Count, Flag("Data", "Most rows to use.", "N")] = 512
    max_length: Annotated[
        Count | None,
        Expects("a whole number of at least 1"),
        Flag("Data", f"Cut rows here. Default: {DEFAULT_LENGTH}, or a shorter context.", "N"),
    ] = None
    seed: Annotated[Index, Flag("Data", "Seed for the choice of rows.", "N")] = 0


class EngineOptions(Options):
    engine: Annotated[
        Names, Flag("Engine", "vllm, sglang or trtllm; repeatable.", "NAME[==VERSION]")
    ] = ("vllm",)


class ContextOptions(Options):
    context: Annotated[
        Count | None,
        Expects("a whole number of at least 1"),
        Flag("Engine", "The most tokens that you will serve. Default: the model's context.", "N"),
    ] = None


class GpuOptions(Options):
    gpu: Annotated[
        str,
        PlainValidator(_gpu),
        _one_of(*GPUS, "h200"),
        Flag("Engine", "h100, a100, l40s, b200 or mi300x. Default: this machine's.", "NAME"),
    ] = "auto"


class PrecisionOptions(Options):
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        _one_of("auto", "float32", "bfloat16", "float16"),
        Flag("Running", "Compute in float32, bfloat16 or float16.", "NAME"),
    ] = "auto"


@dataclass(frozen=True)
class Recorded:
    """The tokens of the run that a recipe repeats, and its rows if they were built-in ones."""

    sha256: str
    builtin_rows: int | None


class Recipe(ContextOptions, PrecisionOptions, EngineOptions, DataOptions):
    """The options that decide the scales. A YAML file or an earlier output can give them."""

    cache_dtype: Annotated[
        Literal["fp8", "nvfp4", "int4_per_token_head"],
        _one_of(*TARGET_CACHES),
        Flag("Scales", "The cache to serve: fp8, nvfp4 or int4_per_token_head.", "DTYPE"),
    ] = "fp8"
    method: Annotated[
        Literal["search", "amax"],
        _one_of("search", "amax"),
        Flag("Scales", "search: least error. amax: headroom * amax / 448.", "NAME"),
    ] = "search"
    headroom: Annotated[
        Number,
        Field(ge=1),
        Expects("a number of at least 1"),
        Flag("Scales", "Room above the largest value seen.", "X"),
    ] = 2.0
    granularity: Annotated[
        Literal["tensor", "head"],
        _one_of("tensor", "head"),
        Flag("Scales", "One scale for each tensor, or for each head.", "tensor|head"),
    ] = "tensor"
    align: Annotated[
        bool,
        Field(strict=True),
        Expects("true or false"),
        Flag(
            "Scales",
            "Edit Q and K to round better; exact on 16-bit weights.",
            names=("--align/--no-align",),
        ),
    ] = False
    fit: Annotated[
        bool,
        Field(strict=True),
        Expects("true or false"),
        Flag(
            "Scales", "--align, and a learned edit that is nearly exact.", names=("--fit/--no-fit",)
        ),
    ] = False
    recorded: Recorded | None = None

    @property
    def cache(self) -> CacheDtype:
        return TARGET_CACHES[self.cache_dtype]


class RunOptions(PrecisionOptions):
    """How a model is fetched and run, and where its report goes."""

    device: Annotated[Text, Flag("Running", "cpu, cuda or cuda:N.", "NAME")] = "auto"
    revision: Annotated[str | None, Flag("Running", "A hub branch, tag or commit.", "REV")] = None
    trust_remote_code: Annotated[
        Switch, Flag("Running", "Run the Python code in the checkpoint.")
    ] = False
    report: Annotated[
        Location | None, Flag("Output", "Also write a page with plots.", "FILE.html")
    ] = None


class OutputOptions(Options):
    output: Annotated[
        Location | None, Flag("Output", "Folder to write.", "DIR", ("--output", "-o"))
    ] = None
    in_place: Annotated[Switch, Flag("Output", "Replace MODEL, in one atomic step.")] = False
    force: Annotated[Switch, Flag("Output", "Replace a checkpoint at the output.")] = False
    # pydantic's models have a method named `copy`.
    copy_weights: Annotated[
        Switch, Field(alias="copy"), Flag("Output", "Copy weight files: the default for -o.")
    ] = False
    link: Annotated[
        Switch, Flag("Output", "Hard-link unchanged weight files: editing one then edits both.")
    ] = False


class AllowOptions(Options):
    allow: Annotated[
        tuple[str, ...],
        PlainValidator(_waivable_codes),
        Expects(f"the code of a doubt or a warning, never of an error: {', '.join(_WAIVABLE)}"),
        Flag("Verdict", "Waive this doubt or, under --strict, this warning; repeatable.", "CODE"),
    ] = ()


class VerdictOptions(AllowOptions):
    """What passes."""

    max_kl: Annotated[
        Number,
        Field(ge=0),
        Expects("a number of at least 0"),
        Flag("Verdict", "Most KL, in nats a token.", "X"),
    ] = MAX_KL
    strict: Annotated[Switch, Flag("Verdict", "Fail on warnings too.")] = False


class CalibrateOptions(Recipe, GpuOptions, RunOptions, OutputOptions, VerdictOptions):
    model: Model
    recipe: Annotated[
        Name | None, Flag("Scales", "Options from YAML or a kvcalib.json; flags win.", "NAME|FILE")
    ] = None
    dry_run: Annotated[Switch, Flag("Output", "Print the plan; run and write nothing.")] = False
    no_verify: Annotated[Switch, Flag("Verdict", "Skip the measured check.")] = False


class CheckOptions(
    RunOptions, DataOptions, ContextOptions, GpuOptions, EngineOptions, VerdictOptions
):
    """What `verify` and `compare` share."""

    checkpoint: Model
    engine_args: Annotated[
        tuple[str, ...] | None,
        PlainValidator(_words),
        Field(repr=False),  # it may hold a key
        Argument("After --, the flags that you launch the engine with. They are judged too."),
    ] = None
    samples: Annotated[Count, Flag("Data", "Most rows to use.", "N")] = HELD_OUT_SAMPLES
    max_length: Annotated[
        Count | None,
        Expects("a whole number of at least 1"),
        Flag("Data", "Test no further. Default: 131072 on a GPU, 8192 on a CPU.", "N"),
    ] = None
    backend: Annotated[str | None, Flag("Engine", "The engine's attention backend.", "NAME")] = None
    tp: Annotated[Count, Flag("Engine", "Tensor-parallel size.", "N")] = 1
    skip_layer: Annotated[
        tuple[int, ...],
        Expects("a list of layer numbers"),
        Flag("Engine", "Judge vLLM with this layer in 16 bits; repeatable.", "N"),
    ] = ()
    run: Annotated[Switch, Flag("Engine", "Start your own vLLM or SGLang, and observe it.")] = False
    engine_python: Annotated[
        Name | None,
        Flag("Engine", "The interpreter that has the engine. Default: this one.", "PATH"),
    ] = None
    engine_timeout: Annotated[
        Count, Flag("Engine", "Seconds that each start of it, or its scoring, may take.", "N")
    ] = 1800
    reference: Annotated[
        Name | None,
        Flag("Verdict", "Measure the KL from this model, such as the bf16 original.", "MODEL"),
    ] = None
    task: Annotated[
        Names, Flag("Verdict", "retrieval, or an lm-eval task or YAML file; repeatable.", "NAME")
    ] = ()
    task_margin: Annotated[
        Number,
        Field(gt=0),
        Expects("a number above 0"),
        Flag("Verdict", "Most that a task's score may drop.", "X"),
    ] = TASK_MARGIN
    task_limit: Annotated[
        Count | None,
        Expects("a whole number of at least 1"),
        Flag("Data", "Most documents of a task, or retrieval's rows at each length.", "N"),
    ] = None
    # Only `verify` has flags for these.
    kv_cache_dtype: str | None = None
    server: str | None = None
    served_model: str | None = None
    static: bool = False


class VerifyOptions(CheckOptions):
    kv_cache_dtype: Annotated[
        str | None, Flag("Engine", "Judge a launch with this flag, not the printed one.", "DTYPE")
    ] = None
    server: Annotated[
        str | None, Flag("Engine", "Also check this live server. Key: KVCALIB_API_KEY.", "URL")
    ] = None
    served_model: Annotated[
        str | None, Flag("Engine", "The model's name on the server.", "NAME")
    ] = None
    static: Annotated[Switch, Flag("Verdict", "Read configs and scales only.")] = False


class CompareOptions(CheckOptions):
    cache: Annotated[
        Names, Flag("Engine", "A --kv-cache-dtype to try; repeatable. Default: the usual.", "DTYPE")
    ] = ()


class ApplyOptions(AllowOptions, GpuOptions, EngineOptions, OutputOptions):
    source: Annotated[Location, Argument("The checkpoint to take the scales from.")]
    model: Model


def marker(field: FieldInfo, kind: type[T]) -> T | None:
    """The field's Flag, Argument or Expects."""
    return next((item for item in reversed(field.metadata) if isinstance(item, kind)), None)


Command = TypeVar("Command", bound=Callable[..., Any])


def takes(options: type[Options]) -> Callable[[Command], Command]:
    """Show a command's `**flags` as the keyword arguments that they are, to help() and editors."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *named, _ = signature.parameters.values()
        flags: Sequence[inspect.Parameter] = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for name, field in options.public().items()
            if name not in signature.parameters
        ]
        command.__signature__ = signature.replace(parameters=[*named, *flags])  # type: ignore[attr-defined]
        return command

    return decorate
