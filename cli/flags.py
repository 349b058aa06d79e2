"""Flags, declared once for the commands that share them."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_OUTPUT, _DATA, _ENGINE, _RUN = "Output", "Data", "Engine", "Running"


def _option(text: str, panel: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


def _switch(name: str, text: str, panel: str) -> Any:
    return _option(text, panel, None, name)


Checkpoint = Annotated[str, Argument(help="A folder, or a Hugging Face model id.")]
ScaleSource = Annotated[str, Argument(help="The checkpoint to take the scales from.")]

Output = Annotated[Path | None, _option("Folder to write.", _OUTPUT, "DIR", "--output", "-o")]
InPlace = Annotated[bool, _switch("--in-place", "Replace MODEL, in one atomic step.", _OUTPUT)]
Force = Annotated[bool, _switch("--force", "Replace a checkpoint at the output.", _OUTPUT)]
Copy = Annotated[bool, _switch("--copy", "Copy weight files instead of linking them.", _OUTPUT)]
Json = Annotated[bool, _switch("--json", "Print one JSON object on stdout.", _OUTPUT)]
DryRun = Annotated[bool, _switch("--dry-run", "Print the plan; run and write nothing.", _OUTPUT)]
Report = Annotated[Path | None, _option("Also write a page with plots.", _OUTPUT, "FILE.html")]
Strict = Annotated[bool, _switch("--strict", "Fail on warnings too.", _OUTPUT)]

Data = Annotated[
    list[str] | None,
    _option(
        "File, folder or hub OWNER/NAME[:CONFIG[:SPLIT]]; repeatable. Default: built in.",
        _DATA,
        "SOURCE",
    ),
]
TextColumn = Annotated[str | None, _option("The field that holds the text.", _DATA, "NAME")]
Samples = Annotated[int | None, _option("Most rows to use. Default: 512.", _DATA, "N")]
HeldOutSamples = Annotated[int, _option("Most rows to use. Default: 16.", _DATA, "N")]
MaxLength = Annotated[
    int | None, _option("Cut rows here. Default: 2048, or a shorter context.", _DATA, "N")
]
Seed = Annotated[int | None, _option("Seed for the choice of rows. Default: 0.", _DATA, "N")]

Recipe = Annotated[
    str | None, _option("Options from YAML or a kvcalib.json; flags win.", "Scales", "NAME|FILE")
]
Method = Annotated[
    str | None,
    _option("search (default): least error. amax: headroom * amax / 448.", "Scales", "NAME"),
]
Granularity = Annotated[
    str | None, _option("One scale a tensor (default), or a head.", "Scales", "tensor|head")
]
Align = Annotated[
    bool | None,
    _option(
        "Edit Q and K weights so that they round better.", "Scales", None, "--align/--no-align"
    ),
]
Headroom = Annotated[
    float | None, _option("Room above the largest value seen. Default: 2.", "Scales", "X")
]

Engine = Annotated[
    list[str] | None,
    _option("vllm (default), sglang or trtllm; repeatable.", _ENGINE, "NAME[==VERSION]"),
]
KvCacheDtype = Annotated[
    str | None, _option("Judge a launch with this flag, not the printed one.", _ENGINE, "DTYPE")
]
Backend = Annotated[str | None, _option("The engine's attention backend.", _ENGINE, "NAME")]
Tp = Annotated[int, _option("Tensor-parallel size. Default: 1.", _ENGINE, "N")]
SkipLayer = Annotated[
    list[int] | None, _option("Judge vLLM with this layer in 16 bits; repeatable.", _ENGINE, "N")
]
Server = Annotated[
    str | None, _option("Also check this live server. Key: KVCALIB_API_KEY.", _ENGINE, "URL")
]
ServedModel = Annotated[str | None, _option("The model's name on the server.", _ENGINE, "NAME")]

Static = Annotated[bool, _switch("--static", "Read configs and scales only.", _RUN)]
NoVerify = Annotated[bool, _switch("--no-verify", "Skip the measured check.", _RUN)]
MaxKl = Annotated[float | None, _option("Most KL, in nats a token. Default: 0.05.", _RUN, "X")]
Device = Annotated[str, _option("auto (default), cpu, cuda or cuda:N.", _RUN, "NAME")]
Dtype = Annotated[
    str | None, _option("auto (default), float32, bfloat16 or float16.", _RUN, "NAME")
]
Revision = Annotated[str | None, _option("A hub branch, tag or commit.", _RUN, "REV")]
TrustRemoteCode = Annotated[
    bool, _switch("--trust-remote-code", "Run the Python code in the checkpoint.", _RUN)
]
