"""The colours of the page, the SVG and the Graphviz source."""

_PAIRS = {
    "page": ("#f7f7f5", "#15171a"),
    "card": ("#ffffff", "#1d2024"),
    "rule": ("#e0e0dc", "#31353b"),
    "ink": ("#1f2328", "#e4e6e9"),
    "soft": ("#5d646d", "#a0a7b0"),
    "line": ("#a4aab2", "#666e79"),
    "accent": ("#1d62c9", "#7db1ff"),
    "cause": ("#b93815", "#ff9470"),
    "wash": ("#fdeee7", "#3a251e"),
    "level0": ("#f6f7f8", "#262a30"),
    "level1": ("#e2eefc", "#1d3149"),
    "level2": ("#e1f3e6", "#1d3828"),
    "level3": ("#f0e7fb", "#352a4b"),
    "finite": ("#e6e8ea", "#343940"),
    "nan": ("#c2185b", "#ff6fa5"),
    "spoiled": ("#f7dbe6", "#47293a"),
    "plus": ("#d98a00", "#ffc14d"),
    "minus": ("#1d62c9", "#7db1ff"),
}

LIGHT = {name: pair[0] for name, pair in _PAIRS.items()}
DARK = {name: pair[1] for name, pair in _PAIRS.items()}
VARIABLES = {name: f"var(--{name})" for name in _PAIRS}


def shade(order: int) -> str:
    """The name of the colour for nodes of this order. Beyond the third they go round."""
    return f"level{(order - 1) % 3 + 1 if order else 0}"
