"""The word-level tokenizer."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from tf_nlm.text.chunking import MAX_CACHE_ENTRIES
from tf_nlm.text.normalization import Normalizer
from tf_nlm.text.pretokenizers import PreTokenizer, apply_rules, get_pretokenizer
from tf_nlm.text.tokenizer import Tokenizer, WordSpan, check_vocabulary_size, iterate_training_texts

EOS_TOKEN, UNK_TOKEN = "<eos>", "<unk>"
MAX_COUNTED_WORDS = 2**20


class WordTokenizer(Tokenizer):
    """Maps words to ids, and words outside the vocabulary to `<unk>`.

    Args:
        vocabulary: The tokens in order of id, including `<eos>` and `<unk>`.
        conventions: The name of the pre-tokenization rules.
            `"natural"` keeps case, digits and punctuation, and splits Chinese and Japanese into
            characters.
            `"treebank"` rewrites English in the format of the Penn Treebank.
            `"clitics"` is `"natural"`, with clitics such as `'s` as separate tokens.
            `"any_case"` is `"clitics"`, and looks up an unknown word again in lower case.
            `"letters"` keeps the letters a to z, in lower case.
            `"spaces"` splits at whitespace only.
            `"ascii_spaces"` splits at ASCII whitespace only, and not at a no-break space.
            `"characters"` makes each character a token, with `▁` for a space.
        nfc: Whether text is normalized to NFC. By default it is, and a word that the vocabulary
            contains in decomposed form is matched too.

    Raises:
        ValueError: If `vocabulary` has duplicates or lacks `<eos>` or `<unk>`, or if `conventions`
            is unknown.

    >>> tokenizer = WordTokenizer.train(["Hello, world!"])
    >>> tokenizer.tokenize("Hello, moon!")
    ['Hello', ',', '<unk>', '!']
    >>> tokenizer.decode(tokenizer.encode("Hello, world!"))
    'Hello, world!'
    """

    kind = "word"
    unk_id: int

    def __init__(
        self, vocabulary: Sequence[str], conventions: str = "natural", nfc: bool | None = None
    ) -> None:
        super().__init__(vocabulary)
        self.nfc = nfc
        self.conventions = conventions
        self.rules = get_pretokenizer(conventions)
        self.eos_id = self.convert_token_to_id(EOS_TOKEN)
        self.unk_id = self.convert_token_to_id(UNK_TOKEN)
        del self._ids[EOS_TOKEN]  # A literal `<eos>` in a text is not the end of a sentence.
        self.normalizer = self._create_normalizer()
        for index, token in enumerate(self.vocabulary):
            if not token.isascii():  # If two tokens are equivalent, the normalized one is used.
                self._ids.setdefault(self.normalize_text(token), index)

    def _create_normalizer(self) -> Normalizer | None:
        if self.nfc is not None:
            return Normalizer() if self.nfc else None
        characters = "".join(set("".join(self.vocabulary)))
        # Both cases of a letter must have the same form for `any_case` to match them.
        return Normalizer(set(characters + characters.swapcase()))

    @property
    def word_ids(self) -> Mapping[str, int]:
        """The id of each word that `split` can return and the vocabulary contains."""
        return self._ids

    @classmethod
    def train(
        cls,
        lines: Iterable[str],
        vocabulary_size: int = 10_000,
        conventions: str = "natural",
        min_count: int = 1,
        *,
        nfc: bool = True,
    ) -> Self:
        """Builds a vocabulary of the most frequent words.

        Args:
            lines: The training text.
            vocabulary_size: The maximum number of tokens, including `<eos>` and `<unk>`.
            conventions: The name of the pre-tokenization rules, as in the constructor.
            min_count: The minimum number of occurrences of a word.
            nfc: Whether text is normalized to NFC.

        Returns:
            The trained tokenizer.

        Raises:
            ValueError: If `vocabulary_size` is less than 3, or no word reaches `min_count`.
        """
        vocabulary = select_frequent_words(
            iterate_training_texts(lines, nfc), vocabulary_size, conventions, min_count
        )
        return cls(vocabulary, conventions, nfc=nfc)

    def split(self, text: str) -> list[str]:
        """Returns the words of `text`, including those outside the vocabulary."""
        return self._split_normalized(self.normalize_text(text))

    def _split_normalized(self, text: str) -> list[str]:
        return self.rules.words(text)

    def split_pretokens(self, line: str) -> Iterator[list[str]]:
        return self.rules.split_pretokens(line)

    def encode_without_special_tokens(self, text: str) -> list[int]:
        ids = self._ids
        return [
            ids[word]
            if word in ids
            else ids.get(apply_rules(self.rules.fallback_rules, word), self.unk_id)
            for word in self.split(text)
        ]

    def words(self, text: str) -> list[WordSpan]:
        if self.rules.space is None:
            raise ValueError(
                f"the {self.conventions} conventions rewrite a text, so its words cannot be located"
            )
        return self._locate_words(text, self._find_words)

    def _find_words(self, text: str) -> list[WordSpan]:
        spans, end = [], 0
        for token_index, word in enumerate(self._split_normalized(text)):
            end = text.index(word, end) + len(word)
            spans.append(WordSpan(token_index, end - len(word), end))
        return spans

    def join(self, tokens: list[str]) -> str:
        return apply_rules(self.rules.join, " ".join(tokens))

    def get_config(self) -> dict[str, Any]:
        return {
            "conventions": self.conventions,
            "nfc": self.nfc,
            "vocabulary": list(self.vocabulary),
        }


def select_frequent_words(
    lines: Iterable[str], vocabulary_size: int, conventions: str, min_count: int
) -> list[str]:
    """Returns a vocabulary of the reserved tokens and the most frequent words of `lines`."""
    check_vocabulary_size(vocabulary_size, 3)
    rules = get_pretokenizer(conventions)
    counts = _count_words(lines, rules, max(MAX_COUNTED_WORDS, 4 * vocabulary_size))
    reserved = [EOS_TOKEN, UNK_TOKEN, *rules.required_tokens]
    for token in reserved:
        del counts[token]
    most_frequent = counts.most_common(vocabulary_size - len(reserved))
    words = [word for word, count in most_frequent if count >= min_count]
    if not words:
        raise ValueError("the text has no words to build a vocabulary from")
    return [*reserved, *words]


def _count_words(lines: Iterable[str], rules: PreTokenizer, max_words: int) -> Counter[str]:
    """Above `max_words` distinct words, drops the less frequent half to bound memory."""
    word_counts: Counter[str] = Counter()
    pretoken_counts: Counter[str] = Counter()

    def flush_counts() -> None:
        for pretoken, count in pretoken_counts.items():
            for word in rules.words(pretoken):
                word_counts[word] += count
        pretoken_counts.clear()
        if len(word_counts) > max_words:
            ranked = sorted(word_counts, key=word_counts.__getitem__, reverse=True)
            for word in ranked[max_words // 2 :]:
                del word_counts[word]

    for line in lines:
        for pretokens in rules.split_pretokens(line):
            pretoken_counts.update(pretokens)
            if len(pretoken_counts) > MAX_CACHE_ENTRIES:
                flush_counts()
    flush_counts()
    return word_counts
