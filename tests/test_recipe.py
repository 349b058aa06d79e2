import pytest

from kvcalib.recipe import Recipe, load_recipe, shipped_recipes

SHIPPED = {
    "best": Recipe(align=True),
    "default": Recipe(),
    "long-context": Recipe(samples=32, max_length=32768),
    "per-head": Recipe(granularity="head"),
    "portable": Recipe(engine=("vllm", "sglang")),
    "quick": Recipe(samples=6, max_length=256, headroom=4),
}


@pytest.mark.parametrize("name", sorted(SHIPPED.keys() | shipped_recipes().keys()))
def test_a_shipped_recipe_loads_and_shows_its_command(name):
    assert load_recipe(name, {}) == SHIPPED[name]
    assert "kvcalib calibrate MODEL" in shipped_recipes()[name]
