"""The names by which a user may give a card."""

import re

from fusion_kernels.cards.card import Card

PRODUCTS = {
    "sm_70": ("V100",),
    "sm_75": ("T4",),
    "sm_80": ("A100", "A800", "A30"),
    "sm_86": ("A10", "A10G", "A40", "RTX A6000", "RTX 3080", "RTX 3090"),
    "sm_89": ("L4", "L20", "L40", "L40S", "RTX 4080", "RTX 4090", "RTX 6000 Ada"),
    "sm_90": ("H100", "H200", "H800", "H20", "GH200"),
    "sm_100": ("B200", "GB200"),
    "sm_103": ("B300", "GB300"),
    "sm_120": ("RTX 5080", "RTX 5090", "RTX PRO 6000"),
    "gfx942": ("MI300X", "MI325X"),
    "gfx950": ("MI350X", "MI355X"),
}


def card_named(name: Card | str) -> Card:
    """From an architecture (`sm_80`), or a product (`A100`) in as full a name as its driver's."""
    if isinstance(name, Card):
        return name
    if not isinstance(name, str):
        raise TypeError(f"a card is given by its name, such as 'sm_90' or 'H100', not as {name!r}")
    if re.fullmatch(r"sm_[1-9]\d{1,2}|gfx[\da-f]{3,4}|cpu", arch := name.strip().lower()):
        return Card(arch)
    for arch, products in PRODUCTS.items():
        choices = "|".join(each.replace(" ", "[ _-]?") for each in products)
        if re.search(rf"\b({choices})\b", name, re.IGNORECASE):
            return Card(arch)
    known = ", ".join(each for products in PRODUCTS.values() for each in products)
    raise ValueError(
        f"unknown card {name!r}: give an architecture, such as sm_90 or gfx942, or one of {known}"
    )
