"""How advice writes a setting: as the place where the user types takes it."""

#: What goes before an option, such as `%gradpdb ` in a notebook. The last one counts.
option_prefixes: list[str] = [""]


def option(name: str) -> str:
    return option_prefixes[-1] + name
