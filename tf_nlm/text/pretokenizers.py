"""Pre-tokenization and detokenization, as lists of regular-expression rules.

Python and the exported graph run the same rules, so patterns use only what `re` and RE2 share: no
lookaround, and explicit character ranges, since Unicode classes change from version to version.
`re` backtracks, so a pattern that can fail must not start with a repetition: that is quadratic.
Stored tokenizers refer to their rules by name, so a change in behavior needs a new name.
"""

import dataclasses
import functools
import re
import string
from collections.abc import Iterator

from tf_nlm.text.chunking import split_long_line

_TO_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


@dataclasses.dataclass(frozen=True)
class Replace:
    pattern: str
    replacement: str

    @functools.cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    def __call__(self, text: str) -> str:
        return self._compiled.sub(self.replacement, text)


class LowerCase:
    """Lowercases ASCII letters only, as TensorFlow's op does."""

    def __call__(self, text: str) -> str:
        return text.translate(_TO_LOWER)


class UnicodeLowerCase:
    """Lowercases all letters, independently of their context."""

    def __call__(self, text: str) -> str:
        return text.replace("Σ", "σ").lower()


Rules = tuple[Replace | LowerCase | UnicodeLowerCase, ...]


@dataclasses.dataclass(frozen=True)
class PreTokenizer:
    """Three lists of rules, for splitting, vocabulary lookup and detokenization.

    `split` inserts spaces between tokens, `fallback_rules` rewrite an out-of-vocabulary token for a
    second lookup, and `join` removes spaces again.
    """

    split: Rules
    fallback_rules: Rules = ()
    join: Rules = ()
    space: str | None = None
    """The whitespace character class, if `split` changes nothing but whitespace."""
    required_tokens: tuple[str, ...] = ()
    """Tokens that every vocabulary includes, even if the training text lacks them."""
    boundary: re.Pattern[str] | None = None
    """Matches where a text can be split without changing its words; by default at each space."""
    word_pattern: re.Pattern[str] | None = None
    """Matches a word after `split`, if a word may contain Unicode whitespace."""

    def words(self, text: str) -> list[str]:
        text = apply_rules(self.split, text)
        return self.word_pattern.findall(text) if self.word_pattern else text.split()

    def split_pretokens(self, line: str) -> Iterator[list[str]]:
        """See `Tokenizer.split_pretokens`."""
        if self.boundary is None:
            return (chunk.split() for chunk in split_long_line(line))
        return map(self.boundary.split, split_long_line(line, self.boundary))


def apply_rules(rules: Rules, text: str) -> str:
    for rule in rules:
        text = rule(text)
    return text


# Control characters, every kind of space, and the byte-order mark.
_SPACE = "\\x00-\\x20\\x7f-\u00a0\u1680\u2000-\u200b\u2028\u2029\u202f\u205f\u3000\ufeff"
# Chinese and Japanese, written without spaces, with their punctuation: one token per character.
_CJK = "\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\ufe30-\ufe4f\uff00-\uffef\U00020000-\U0003ffff"
_PUNCTUATION = (
    r"!-/:-@\[-\^`{-~"
    "\u00a1-\u00a9\u00ab\u00ac\u00ae-\u00b1\u00b4\u00b6-\u00b8\u00bb\u00bf\u00d7\u00f7"
    "\u060c\u061b\u061f\u06d4\u0964\u0965\u2010-\u2027\u2030-\u205e\u20a0-\u20cf\u2100-\u2bff"
    "\u2e00-\u2e7f\U0001f000-\U0001faff"
)
_LETTER = f"[^{_SPACE}{_CJK}{_PUNCTUATION}]"
_WORD = f"{_LETTER}+(?:['’./&-]{_LETTER}+)*"
_NUMBER = r"[0-9]+(?:[,:][0-9]+)+(?:\.[0-9]+)?"

NATURAL = PreTokenizer(
    split=(
        Replace(f"[{_SPACE}]+", " "),
        Replace(f"(<unk>|{_NUMBER}|{_WORD}|--+|\\.\\.+|[^ ])", r"\1 "),
    ),
    join=(
        Replace('" ([^"]*) "', r'"\1"'),
        Replace(r" ([.,;:!?%)\]}”’»…])", r"\1"),
        Replace(r"([(\[{$£€#“‘«¿¡]) ", r"\1"),
        Replace(f" ?([{_CJK}]) ?", r"\1"),
    ),
    space=_SPACE,
)
"""Keeps case, digits and punctuation. Each punctuation mark and Chinese character is a token."""

_CLITIC = "['’](?:s|d|m|t|ll|re|ve)"
CLITICS = PreTokenizer(
    split=(*NATURAL.split, Replace(f"([^ ])({_CLITIC}) ", r"\1 \2 ")),
    join=(*NATURAL.join, Replace(f" ({_CLITIC})([ .,;:!?]|$)", r"\1\2")),
    space=_SPACE,
)
"""Splits off clitics as WikiText does, so that an entity can end before its `'s`."""

_FINAL_SIGMA = Replace(f"({_LETTER})Σ($|[{_PUNCTUATION}])", r"\1ς\2")
ANY_CASE = dataclasses.replace(CLITICS, fallback_rules=(_FINAL_SIGMA, UnicodeLowerCase()))
"""For word vectors, which are often all in lower case."""

LETTERS = PreTokenizer(split=(LowerCase(), Replace("[^a-z]+", " ")))
"""The preprocessing of English in the standard word vector benchmarks."""

# Rules that match a whole token consume the space on each side, so tokens get two spaces.
_DOUBLE_SPACES = Replace(f"[{_SPACE}]+|^|$", "  ")

TREEBANK = PreTokenizer(
    split=(
        Replace("[’‘]", "'"),
        Replace(r"([0-9])[,:]([0-9])", r"\1\2"),
        Replace(r'[,;:!?"“”«»`()\[\]{}…—–]|--+|\.\.+', " "),
        Replace(r"\\?/", r"\\/"),
        Replace("%", " 0 "),
        Replace(r"\$([.0-9])", r"$ \1"),
        Replace("[#£]", " # "),  # The Treebank's pound sign.
        _DOUBLE_SPACES,
        Replace(" N ", " 0 "),  # Rewritten as a number, so that it is not lowercased.
        LowerCase(),
        # Single quotes, unless the first starts a clitic or a decade, or the last follows a plural.
        Replace(r" '(s|d|m|ll|re|ve|[0-9]0s) ", " \x01\\1 "),
        Replace(r" '([^ ])", r" \1"),
        Replace(r"([^ s])'\.? ", r"\1 "),
        Replace("\x01", "'"),
        Replace(r"([^ ])(n't|'s|'d|'m|'ll|'re|'ve|')\.? ", r"\1  \2 "),
        Replace(r" cannot\.? ", " can  not "),
        Replace(r" [-+]?\.?[0-9]+(?:(?:[.-]|\\/)[0-9]+)*\.? ", " N "),
        Replace(r" (?:[-.]|\\/) ", " "),
    ),
    fallback_rules=(Replace(r"\.$", ""),),  # Only the vocabulary can tell "corp." from "said.".
)
"""Mikolov's Penn Treebank: lower case, no punctuation, split clitics and `N` for each number."""

_WHITESPACE = "\\t-\\r\\x1c-\\x20\\x85\\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
SPACES = PreTokenizer(split=(Replace(f"[{_WHITESPACE}]+", " "),), space=_WHITESPACE)
"""For text that is tokenized already."""

_ASCII_WHITESPACE = "\\t-\\r "
ASCII_SPACES = PreTokenizer(
    split=(),
    space=_ASCII_WHITESPACE,
    boundary=re.compile(f"[{_ASCII_WHITESPACE}]"),
    word_pattern=re.compile(f"[^{_ASCII_WHITESPACE}]+"),
)
"""As KenLM and SRILM split text: a no-break space is part of a word."""

WHITESPACE_RULES: Rules = (Replace(f"[{_SPACE}]+", " "), Replace("^ | $", ""))
"""Leaves one plain space between words, and none around them."""

_ABBREVIATIONS = "Prof|Mrs|bzw|ca|etc|evtl|ggf|inkl|usw|vgl|vs"
SENTENCE_SPLIT_RULES: Rules = (
    *WHITESPACE_RULES,
    # Two lowercase letters before a period rule out initials, ordinal numbers and most titles.
    Replace(r'((?:[a-zß-ÿа-я]{2}\.+|[!?])["“”»)]?) (["„“«(¿¡]?[A-ZÀ-ÞА-Я])', "\\1\n\\2"),
    Replace(f"((?:^|[ \n])(?:{_ABBREVIATIONS})\\.)\n", r"\1 "),
    Replace("([。！？][”」]?) ?([^。！？”」])", "\\1\n\\2"),
)
"""Puts each sentence on a separate line. Ambiguous boundaries are not split."""

CHARACTERS = PreTokenizer(
    split=(*WHITESPACE_RULES, Replace(" ", "▁"), Replace("(.)", r"\1 ")),
    join=(Replace(" ", ""), Replace("▁", " "), *WHITESPACE_RULES),
    required_tokens=("▁",),  # A model trained on single words may have to transcribe several.
    boundary=re.compile(f"(?<=[^{_SPACE}▁])(?=[^{_SPACE}▁])"),
)
"""Each character is a token, and so is the space between two words."""

PRETOKENIZERS = {
    "natural": NATURAL,
    "clitics": CLITICS,
    "any_case": ANY_CASE,
    "letters": LETTERS,
    "spaces": SPACES,
    "ascii_spaces": ASCII_SPACES,
    "treebank": TREEBANK,
    "characters": CHARACTERS,
}


def get_pretokenizer(name: str) -> PreTokenizer:
    if name not in PRETOKENIZERS:
        raise ValueError(f"conventions must be one of {', '.join(PRETOKENIZERS)}, not {name!r}")
    return PRETOKENIZERS[name]
