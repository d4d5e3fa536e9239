"""Names and numbers of Qualcomm's chips."""

import re

from .._words import did_you_mean
from ..errors import InputError

#: What the emulator imitates unless told otherwise.
SNAPDRAGON_X_ELITE = 60
#: What Windows can report, and write into a binary, in place of the chip.
_DYNAMIC = 2**31 - 1

_TABLE = """
SDM865=21 SM8350=30 SM4350=31 SM7350=32 QCS410=33 SM8325=34 SM7325=35 SM8450=36 SC8280X=37
SM7315=38 SA8295=39 SM6225=40 SM7450=41 SM8475=42 SM8550=43 SXR1230P=45 SSG2115P=46 STP6225P=47
QCS6125=48 QRB4210=49 SM6450=50 QCS7230=51 SA8255=52 SXR2230P=53 SM7475=54 SM4375=55 QCM4325=56
SM8650=57 SSG2125P=58 SM4450=59 SC8380XP=60 SM7435=61 SA8540=62 AIC100=63 SM7550=64 SM6450Q=65
QCS8550=66 SA8620P=67 SM8635=68 SM8750=69 SM7675=70 SM4635=71 SA8797=72 SM7635=73 SM6650=74
SXR2330P=75 SM6475=76 QCS9100=77 QCM6690=78 IPQ9574=79 IPQ5404=80 IPQ5424=81 QCS8300=82
QCS2290=83 SA525M=84 SM8735=85 SM7750=86 SM8850=87 SC8480XP=88 QCS6490=93 SM8975=103 SM8950=113
SC8340XP=120
"""
PARTS = {name: int(number) for name, number in (row.split("=") for row in _TABLE.split())}

# Products, and parts that QNN compiles for as another, as AI Hub's list of chipsets has them.
_PRODUCTS = {
    "Snapdragon 888": "SM8350",
    "Snapdragon 8 Gen 1": "SM8450",
    "Snapdragon 8+ Gen 1": "SM8475",
    "Snapdragon 8 Gen 2": "SM8550",
    "Snapdragon 8 Gen 3": "SM8650",
    "Snapdragon 8s Gen 3": "SM8635",
    "Snapdragon 8 Elite": "SM8750",
    "Snapdragon 8 Elite Gen 5": "SM8850",
    "Snapdragon 8cx Gen 3": "SC8280X",
    "Snapdragon X Elite": "SC8380XP",
    "Snapdragon X Plus": "SC8380XP",
    "Snapdragon X Plus 8-Core": "SC8340XP",
    "Snapdragon X2 Elite": "SC8480XP",
    "Snapdragon 778G": "SM7325",
    "Snapdragon 7 Gen 4": "SM7750",
    "Snapdragon 8 Elite Gen 6": "SM8950",
    "Snapdragon 8 Elite Extreme Gen 6": "SM8975",
    "SM8750-AC": "SM8750",
    "SM8850-AD": "SM8850",
    "QCM6490": "QCS6490",
    "RB3 Gen 2": "QCS6490",
    "QCS9075": "QCS9100",
    "IQ-9075": "QCS9100",
    "QCS8275": "QCS8300",
    "IQ-8275": "QCS8300",
    "QCS8550 (Proxy)": "SM8550",
    "QCS8450": "SM8450",
    "QCS5121": "SC8380XP",
    "IQ-X5121": "SC8380XP",
    "QCS7181": "SC8380XP",
    "IQ-X7181": "SC8380XP",
    "Q-6690": "QCM6690",
    "QCS7790": "SM7750",
    "Q-7790": "SM7750",
    "QCS8750": "SM8750",
    "Q-8750": "SM8750",
    "SA7255P": "SA8620P",
    "SA8255P": "SA8255",
    "SA8295P": "SA8295",
    "SA8650P": "SA8255",
    "SA8775P": "SA8255",
}

#: The chips of each Hexagon version, as the binaries of QAIRT 2.51 say. The first stands for it.
_BY_ARCHITECTURE = {
    68: "SM8350 SM7350 SM8325 SM7325 SC8280X SM7315 SA8295 SA8540 AIC100 QCS6490",
    69: "SM8450 SM7450 SM8475 SXR2230P SM7475",
    73: "SC8380XP SM8550 SXR1230P SSG2115P SM6450 SA8255 SSG2125P SM7435 SM7550 QCS8550 SM8635 "
    "SM7675 SM7635 SM6650 SM6475 QCS9100 QCM6690 SM8735 SM7750 SC8340XP",
    75: "SM8650 SA8620P QCS8300",
    79: "SM8750 SXR2330P",
    81: "SM8850 SA8797 SC8480XP",
    85: "SM8975 SM8950",
}
_ARCHITECTURES = {
    PARTS[part]: version for version, parts in _BY_ARCHITECTURE.items() for part in parts.split()
}


def architecture_of(soc: int) -> int | None:
    """The generation of the NPU in the chip with QNN's number `soc`, or None if it is unknown.

    That is its Hexagon version, such as 73 for v73.
    """
    return _ARCHITECTURES.get(soc)


def soc_with(architecture: int) -> int | None:
    """QNN's number for a typical chip with a given generation of NPU, or None if none is known.

    `architecture` is that generation's Hexagon version, such as 73 for v73.
    """
    return next((soc for soc, version in _ARCHITECTURES.items() if version == architecture), None)


def _key(name: str) -> str:
    """Reduce a chip's name to a key for looking it up, so that its different spellings match.

    Case, punctuation, brand words such as "Snapdragon" and the suffixes of boards are dropped.
    """
    bare = re.sub(r"qualcomm|snapdragon|dragonwing|[\s_()®™-]", "", name.lower())
    return re.sub(r"(forgalaxy)?(mobile|crd|qrd|adp|evk|mtp|visionkit)?$", "", bare)


def soc_number(soc: int | str) -> int:
    """QNN's number for a chip, given as a part name (``"SM8650"``), a product name or a number.

    An unknown name raises `InputError`.
    """
    if isinstance(soc, str) and (number := re.fullmatch(r"(?i)\s*(?:soc\s*)?(\d{1,20})\s*", soc)):
        soc = int(number[1])
    if isinstance(soc, int) and not isinstance(soc, bool) and 0 < soc < 2**31:
        return soc  # chips newer than the table work by number
    names = PARTS | {product: PARTS[part] for product, part in _PRODUCTS.items()}
    keys = {_key(name): name for name in names}
    if (key := _key(str(soc))) in keys:
        return names[keys[key]]
    hint = did_you_mean(soc, names)
    raise InputError(
        f"{soc!r} is not a SoC that aioqnn knows.{hint} Give a part name such as "
        '"SM8650", a product name such as "Snapdragon X Elite", or QNN\'s number for the chip.'
    )


def soc_name(number: int) -> str:
    """The part name of the chip with QNN's `number`, such as "SM8650", or "SoC N" if unknown."""
    return next((name for name, known in PARTS.items() if known == number), f"SoC {number}")


def reported(number: int) -> int | None:
    """Return `number`, which a device or a context binary gave as its chip, if it names a chip.

    They give 0, or a placeholder on Windows, when they do not name one. The result is then None.
    """
    return number if 0 < number < _DYNAMIC else None


def described(soc: int | None, architecture: int | None) -> str:
    """Describe a chip for an error message, as in "SM8650 (SoC 57, Hexagon v75)".

    `soc` is QNN's number for the chip, and `architecture` is its Hexagon version. Either may be
    None if it is not known.
    """
    named = soc in PARTS.values()
    architecture = architecture or architecture_of(soc or 0)
    facts = [f"SoC {soc}"] * named + [f"Hexagon v{architecture}"] * bool(architecture)
    name = soc_name(soc) if soc else "a SoC that does not give its number"
    return f"{name} ({', '.join(facts)})" if facts else name
