"""The section that an output's README.md gains."""

import random
import shutil

import pytest

import kvcalib
from kvcalib.checkpoint.card import with_section, without_section
from kvcalib.report.card import plain
from kvcalib.report.wording import figure
from tests.support.runs import SHORT, calibrated

CARD = b"---\r\nlicense: mit\r\n---\r\n# Mod\xe8le\r\n"


def test_the_card_has_the_figures_and_a_command_without_a_path(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "README.md").write_bytes(CARD)
    result = kvcalib.calibrate(model, tmp_path / "out", method="amax", device="cpu", **SHORT)
    card = (tmp_path / "out/README.md").read_bytes()
    assert card.startswith(CARD) and (model / "README.md").read_bytes() == CARD
    section = card.removeprefix(CARD).decode()
    for fact in ("fp8 KV cache", "--method amax", figure(result.quality.kl), "256 bytes a token"):
        assert fact in section
    assert "    vllm serve MODEL\r\n" in section and str(tmp_path) not in section

    kvcalib.apply(result.output, result.output, tmp_path / "moved")
    kvcalib.apply(result.output, result.output, in_place=True)
    for folder in (tmp_path / "moved", result.output):
        assert [file.read_bytes() for file in folder.glob("README*")] == [CARD]


def test_force_sets_an_old_card_aside_only_for_its_authors_text(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "README.md").write_bytes(CARD)
    output = calibrated(model, tmp_path / "out")
    calibrated(model, output, force=True)
    assert not (output / "README.md.old").exists()
    with (output / "README.md").open("a") as card:
        card.write("My notes.")
    calibrated(model, output, force=True)
    assert (output / "README.md.old").read_bytes().endswith(b"My notes.")


def test_a_section_comes_and_goes_without_touching_the_rest():
    chance, pieces = (
        random.Random(0),
        [b"\n", b"\r\n", b"text", b"\xff", b"<!-- kvcalib: start -->"],
    )
    for _ in range(300):
        card = b"".join(chance.choices(pieces, k=chance.randrange(6)))
        twice = with_section(with_section(card, "old"), "new")
        assert twice == with_section(card, "new") and without_section(twice) == card


START, END = b"<!-- kvcalib: start -->", b"<!-- kvcalib: end -->"


@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("gap", [0, 1, 2])
def test_a_section_between_the_authors_lines_leaves_them_whole(end, gap):
    above, below = end.join([b"---", b"license: mit", b"---", *[b""] * (1 + gap)]), b"# Mine" + end
    card = above + end.join([START, b"old", END, b""]) + below
    assert without_section(card) == above + below
    assert with_section(card, "a\nb") == above + end.join([START, b"a", b"b", END, b""]) + below


@pytest.mark.parametrize(
    "quoting",
    [
        b"From `%b` on.\n\nMine.\n\nUp to `%b`.\n",
        b"%b opens it.\nMine.\n%b closes it.\n",
        b"```html\n%b\nMine.\n%b\n```\n",
        b"~~~\r\n%b\r\n~~~\r\nMine.\r\n~~~\r\n%b\r\n~~~\r\n",
        b"````\n```\n%b\nMine.\n%b\n```\n````\n",
        b"    %b\n    Mine.\n    %b\n",
        b"> %b\n> Mine.\n> %b\n",
    ],
)
def test_a_quoted_marker_is_no_marker(quoting):
    card = quoting % (START, END)
    twice = with_section(with_section(card, "old"), "new")
    assert twice.startswith(card) and b"old" not in twice
    assert without_section(twice) == without_section(card) == card


def test_a_name_stays_text():
    assert plain("a_b <!-- kvcalib: end --> [x](y) | _z_\n") == (
        r"a_b \<!-- kvcalib: end --\> \[x\](y) \| \_z\_\\n"
    )
