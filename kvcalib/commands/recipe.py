"""Recipes: options from a shipped name, a YAML or JSON file, or an earlier output's record."""

import copy
import difflib
import json
import re
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from kvcalib.checkpoint import filenames
from kvcalib.data.records import unique_keys
from kvcalib.data.sources import HUB, IN_MEMORY, PRIVATE, public_name, resolve, unnamed
from kvcalib.engines import engine_specs
from kvcalib.errors import OptionError
from kvcalib.findings import Code, Finding, kvcalib_command
from kvcalib.options import Recipe, Recorded, Source

MAX_YAML_BYTES = 64 * 2**10
MAX_JSON_BYTES = 64 * 2**20  # a record also holds statistics for every layer
MAX_DEPTH = 8
OPTIONS = tuple(Recipe.public())
_MODIFIER = re.compile(rb"(?m)^[ -]*\w+Modifier *:")
_LAYOUT = "Write one `name: value` on each line."


def shipped_recipes() -> dict[str, str]:
    """Each recipe's YAML text, by name."""
    entries = sorted(files("kvcalib.recipes").iterdir(), key=lambda entry: entry.name)
    recipes = (entry for entry in entries if entry.name.endswith(".yaml"))
    return {entry.name.removesuffix(".yaml"): entry.read_text("utf-8") for entry in recipes}


def load_recipe(recipe: Source | None, flags: Mapping[str, Any]) -> Recipe:
    """The recipe's options, but for those that `flags` gives."""
    parsed = Recipe(**{name: flags[name] for name in OPTIONS if name in flags})
    engine_specs(parsed.engine)
    given = {name: getattr(parsed, name) for name in parsed.model_fields_set}
    if "data" in given:
        given["data"] = tuple(map(resolve, parsed.data))
    dropped = {"context": None} if given.get("fit") is False else {}  # it belongs to the fit
    return _open(recipe, given).model_copy(update=dropped | given)


def recipe_json(recipe: Recipe) -> dict[str, Any]:
    settings = {name: getattr(recipe, name) for name in OPTIONS}
    return settings | {"data": [public_name(source) for source in recipe.data]}


def without_private_data(calibration: dict[str, Any]) -> dict[str, Any]:
    """A record of any release, less the names of local data and the hashes of single rows."""
    record = copy.deepcopy(calibration)
    match record:
        case {"recipe": {"data": list(names)}, "tokens": dict(tokens)}:
            tokens.pop("row_hashes", None)
            names[:] = (n if n == IN_MEMORY or str(n).startswith(HUB) else PRIVATE for n in names)
            tokens["origin"] = PRIVATE if PRIVATE in names else tokens.get("origin")
    match record:
        case {"verdict": {"subject": {"data": str(text)} as subject}}:
            subject["data"] = unnamed(text)
    return record


def check_tokens(recipe: Recipe, sha256: str) -> list[Finding]:
    """Warn if a run that repeats a record has other tokens than the record's."""
    if recipe.recorded is None or recipe.recorded.sha256 == sha256:
        return []
    message = "The tokens are not those of the recorded run, so the scales may differ from its."
    fix = "Use the same data in the same order, the same data options and the same tokenizer."
    return [Code.TOKENS_DIFFER.finding(message, fix)]


def _open(recipe: Source | None, given: Mapping[str, Any]) -> Recipe:
    if recipe is None:
        return Recipe()
    if isinstance(recipe, str) and (text := shipped_recipes().get(recipe)):
        return _validated(recipe, _parse_yaml(recipe, text.encode()).items())
    path, document = _read(recipe)
    if "format_version" in document:
        return _from_record(str(path), document, given)
    chosen = _validated(str(path), document.items())
    data = tuple(resolve(source, path.parent) for source in chosen.data)
    return chosen.model_copy(update={"data": data})


def _read(recipe: Source) -> tuple[Path, dict[str, Any]]:
    path = Path(recipe)
    try:
        path = path / filenames.RECORD if path.is_dir() else path
        is_json = path.suffix.lower() == ".json"
        limit = MAX_JSON_BYTES if is_json else MAX_YAML_BYTES
        with path.open("rb") as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        names = list(shipped_recipes())
        raise OptionError(
            f"Cannot read the recipe {path}: {error.strerror}.",
            _suggest(str(recipe), names) + f"Give a file, or one of {', '.join(names)}.",
        ) from error
    if len(content) > limit:
        raise OptionError(f"{path} is over the limit of {limit:,} bytes for a recipe.", _LAYOUT)
    return path, (_parse_json if is_json else _parse_yaml)(str(path), content)


def _parse_json(name: str, content: bytes) -> dict[str, Any]:
    try:
        document = json.loads(content, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{name} is not valid JSON: {error}.", "Correct the file.") from error
    if not isinstance(document, dict):
        raise OptionError(f"{name} holds no options.", "Give one JSON object.")
    return document


def _parse_yaml(name: str, content: bytes) -> dict[str, Any]:
    import yaml

    if _MODIFIER.search(content):  # first, since its tags and depth would be refused below
        raise OptionError(
            f"{name} is a recipe for llm-compressor, not for kvcalib.",
            "Let llm-compressor quantise the weights. Then run "
            f"{kvcalib_command('calibrate', on='ITS_OUTPUT -o OUT')}, without --recipe.",
        )

    class Loader(yaml.SafeLoader):
        """Decimal numbers only: YAML 1.1 reads 0512 as 330, and 1:30 as 90."""

    Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))
    Loader.add_constructor("tag:yaml.org,2002:float", lambda _, node: float(node.value))
    try:
        # Events come one at a time, so the limits hold before anything is built.
        depth = 0
        for event in yaml.parse(content, Loader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise OptionError(f"{name} nests deeper than the limit of {MAX_DEPTH}.", _LAYOUT)
            if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None):
                raise OptionError(f"{name} has a YAML alias or tag.", "Write the plain value.")
        root, loader = yaml.compose(content, Loader), Loader("")
        if not isinstance(root, yaml.MappingNode):
            raise OptionError(f"{name} holds no options.", _layout_fix(content))
        pairs = [[loader.construct_document(node) for node in pair] for pair in root.value]
        return unique_keys([(str(key), value) for key, value in pairs])
    except yaml.reader.ReaderError as error:
        raise OptionError(
            f"{name} is not UTF-8 text, at position {error.position}.", "Save it as UTF-8."
        ) from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise OptionError(f"{name} is not a valid recipe: {cause}", _layout_fix(content)) from error


def _layout_fix(content: bytes) -> str:
    """Text pasted from a web page may hold a space that looks plain, and is a letter to YAML."""
    before, found, _ = content.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f"Line {line} has a no-break space: type a plain one. {_LAYOUT}" if found else _LAYOUT


def _validated(name: str, items: Iterable[tuple[str, Any]]) -> Recipe:
    settings = {}
    for key, value in items:
        option = key.replace("-", "_")
        if option not in OPTIONS:
            fix = _suggest(option, OPTIONS) + f"The options are {', '.join(OPTIONS)}."
            raise OptionError(f"{name} has the unknown option {key!r:.80}.", fix)
        if option in settings:
            raise OptionError(f"In {name}, the key {key!r} is given twice.", "Remove one.")
        settings[option] = value
    try:
        recipe = Recipe(**settings)
        engine_specs(recipe.engine)
        if not all(isinstance(source, str) for source in recipe.data):
            raise OptionError("data holds more than names.", "Give a name or a list of names.")
    except OptionError as error:
        raise OptionError(f"In {name}, {error}", error.fix) from error
    return recipe


def _from_record(name: str, record: dict[str, Any], given: Mapping[str, Any]) -> Recipe:
    match record.get("calibration", record):
        case {
            "recipe": dict(settings),
            "tokens": {"rows": int(rows), "sha256": str(sha256)},
        } as run if rows > 0:
            # `auto` means another precision on another device.
            precision = {"dtype": run.get("compute_dtype") or settings.get("dtype")}
            recipe = _validated(name, (settings | precision).items())
        case _:
            raise OptionError(
                f"{name} records no calibration to repeat.",
                f"Give the {filenames.RECORD} of a checkpoint whose scales kvcalib measured.",
            )
    names = list(map(str, recipe.data))
    if not given.get("data") and not all(name.startswith(HUB) for name in names):
        raise OptionError(
            f"{name} was calibrated on {', '.join(names)}, and keeps no paths.",
            "Name each source again with --data, in that order.",
        )
    same_rows = all(
        given[key] == getattr(recipe, key) for key in given.keys() & {"samples", "max_length"}
    )
    recorded = Recorded(sha256, rows if same_rows and not recipe.data else None)
    return recipe.model_copy(update={"recorded": recorded})


def _suggest(word: str, known: Iterable[str]) -> str:
    return "".join(f"Did you mean {m}? " for m in difflib.get_close_matches(word.lower(), known, 1))
