import re
from pathlib import Path

from torch import nn

from backjac import derivatives
from backjac.derivatives.registry import RULES

PAGE = Path(__file__).parents[2] / "docs" / "layers.md"


def test_the_table_of_layers_is_the_registry():
    rows = re.findall(r"^\| `(\w+Derivatives)` \|([^|]*)\|", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    documented = {
        getattr(nn, layer): getattr(derivatives, rule) for rule, cell in rows for layer in re.findall(r"`(\w+)`", cell)
    }
    built_in = {layer for layer, rule in RULES.items() if rule.__module__.startswith("backjac.")}
    assert set(documented) == {layer for layer in built_in if layer.__module__.startswith("torch.")}
    for layer, rule in documented.items():
        assert next(cls for cls in RULES[layer].__mro__ if cls in documented.values()) is rule
