"""Printing in which users' text stays text, in any encoding."""

import codecs
import io
import re
import sys
import unicodedata
from typing import TextIO

# Control codes, the marks that reorder or break a line, and the bytes of a broken file name.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SPELLINGS = {
    "ẋ": "dx/dt", "ẏ": "dy/dt", "ᵀ": "'", "′": "'", "’": "'", "⁻": "^-", "¹": "1", "²": "^2",
    "³": "^3", "ᵢ": "_i", "ⱼ": "_j", "𝐀": "AA", "𝐁": "BB", "−": "-", "–": "-", "×": "x", "·": "*",
    "→": "->", "…": "...", "≤": "<=", "≥": ">=", "≠": "!=", "∞": "inf", "√": "sqrt", "‖": "||",
    "½": "1/2", "¼": "1/4", "Λ": "Lambda", "Ω": "Omega", "α": "alpha", "γ": "gamma", "δ": "delta",
    "ε": "epsilon", "λ": "lambda", "ρ": "rho", "φ": "phi", "∇": "grad ",
}  # fmt: skip
_SPELL = "jaxcca.spell"


def _spell(error: UnicodeError) -> tuple[str, int]:
    """What stands in for a character that the encoding lacks."""
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    plain = _SPELLINGS.get(character) or unicodedata.normalize("NFKC", character)
    return plain if plain.isascii() else ascii(character)[1:-1], error.start + 1


codecs.register_error(_SPELL, _spell)


def spell_out_missing_characters() -> None:
    """From now on, no character can make standard output or standard error fail."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_SPELL)


def printable(value: object, file: TextIO | None = None) -> str:
    """The text as it will be shown: on one line, with its control codes written out."""
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(value))
    encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, _SPELL).decode(encoding)


def say(*lines: object, file: TextIO | None = None) -> None:
    """Print each argument on a line of its own."""
    print(*(printable(line, file) for line in lines), sep="\n", file=file, flush=True)
