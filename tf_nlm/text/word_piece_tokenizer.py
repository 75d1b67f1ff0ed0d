"""BERT's tokenizer."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import tokenizers

from tf_nlm.common.types import Ids
from tf_nlm.text.chunking import sample_lines
from tf_nlm.text.pretokenizers import NATURAL, Replace, apply_rules
from tf_nlm.text.subword_tokenizer import SubwordTokenizer, train_vocabulary
from tf_nlm.text.tokenizer import check_vocabulary_size, iterate_training_texts

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
PAD_TOKEN, UNK_TOKEN, CLS_TOKEN, SEP_TOKEN, MASK_TOKEN = SPECIAL_TOKENS
MAX_WORD_LENGTH = 100
"""In characters. A longer word is encoded as `[UNK]`."""

DETOKENIZATION_RULES = (
    Replace(f"^{re.escape(CLS_TOKEN)} ?| ?{re.escape(SEP_TOKEN)}$| ##", ""),
    Replace(" ' ", "'"),
    *NATURAL.join,
)


class WordPieceTokenizer(SubwordTokenizer):
    """Splits each word into subwords by greedy longest match, from left to right.

    Args:
        vocabulary: The tokens in order of id, with `[PAD]`, `[UNK]`, `[CLS]`, `[SEP]` and `[MASK]`.
        lower_case: Whether text is lowercased.
        strip_accents: Whether accents are removed; by default the value of `lower_case`.
        split_chinese: Whether each Chinese character is a word.
        special_tokens: Additional tokens that are never split.
        nfc: Whether text is normalized to NFC. By default it is if the vocabulary is from `train`.
        added_tokens: Tokens that are matched anywhere in the text after its case and accents are
            normalized, as those of `add_tokens` are in transformers.
        num_pieces: The number of leading vocabulary entries that are subwords; by default all. The
            special and added tokens after them are only matched whole.

    Raises:
        ValueError: If `vocabulary` has duplicates, or lacks a special or added token.

    >>> tokenizer = WordPieceTokenizer([*SPECIAL_TOKENS, "play", "##ing", "!"])
    >>> tokenizer.tokenize("Playing chess!")
    ['[CLS]', 'play', '##ing', '[UNK]', '!', '[SEP]']
    """

    kind = "wordpiece"

    def __init__(
        self,
        vocabulary: Sequence[str],
        lower_case: bool = True,
        strip_accents: bool | None = None,
        split_chinese: bool = True,
        special_tokens: Sequence[str] = (),
        nfc: bool | None = None,
        added_tokens: Sequence[str] = (),
        num_pieces: int | None = None,
    ) -> None:
        self.num_pieces = num_pieces
        self.normalization = {
            "lower_case": lower_case,
            "strip_accents": strip_accents,
            "split_chinese": split_chinese,
        }
        super().__init__(vocabulary, [*SPECIAL_TOKENS, *special_tokens], nfc, added_tokens)
        self.unk_id, self.start_id, self.eos_id, self.mask_id = map(
            self.convert_token_to_id, SPECIAL_TOKENS[1:]
        )

    @classmethod
    def train(
        cls,
        lines: Iterable[str],
        vocabulary_size: int = 10_000,
        lower_case: bool = True,
        *,
        nfc: bool = True,
    ) -> Self:
        """Starts from the characters of `lines`, and merges the most frequent pairs of subwords.

        Args:
            lines: The training text.
            vocabulary_size: The maximum number of tokens.
            lower_case: Whether text is lowercased.
            nfc: Whether text is normalized to NFC.

        Returns:
            The trained tokenizer.

        Raises:
            ValueError: If `vocabulary_size` is too small for the special tokens and the characters.
        """
        check_vocabulary_size(vocabulary_size, len(SPECIAL_TOKENS) + 1)
        backend = cls(SPECIAL_TOKENS, lower_case).create_backend()
        texts = sample_lines(iterate_training_texts(lines, nfc))
        # The trainer would assign these ids in a nondeterministic order, and breaks ties by id.
        continuations = {
            f"##{character}"
            for chunk in {chunk for text in texts for chunk in text.split()}
            for word, _ in backend.pre_tokenizer.pre_tokenize_str(
                backend.normalizer.normalize_str(chunk)
            )
            for character in word[1:]
        }
        trainer = tokenizers.trainers.WordPieceTrainer(
            vocab_size=vocabulary_size,
            special_tokens=[*SPECIAL_TOKENS, *sorted(continuations)],
            show_progress=False,
        )
        vocabulary = train_vocabulary(backend, trainer, texts)
        if len(vocabulary) > vocabulary_size:
            raise ValueError(
                f"the text's characters alone need a vocabulary_size of {len(vocabulary)}; "
                f"received {vocabulary_size}"
            )
        return cls(vocabulary, lower_case, nfc=nfc)

    def create_backend(self) -> Any:
        piece_ids = {token: index for index, token in enumerate(self.vocabulary[: self.num_pieces])}
        model = tokenizers.models.WordPiece(
            piece_ids, unk_token=UNK_TOKEN, max_input_chars_per_word=MAX_WORD_LENGTH
        )
        backend = tokenizers.Tokenizer(model)
        backend.normalizer = tokenizers.normalizers.BertNormalizer(
            lowercase=bool(self.normalization["lower_case"]),
            strip_accents=self.normalization["strip_accents"],
            handle_chinese_chars=bool(self.normalization["split_chinese"]),
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        for token in self.added_tokens:
            if not backend.normalizer.normalize_str(token):
                raise ValueError(f"the added token {token!r} is empty after normalization")
        return backend

    def _has_trained_layout(self) -> bool:
        # Other trainers, and BERT's own vocabularies, list the initial characters first.
        continuations = sorted(x for x in self.vocabulary if len(x) == 3 and x.startswith("##"))
        initials = sorted(x for x in self.vocabulary if len(x) == 1)
        alphabet = (*SPECIAL_TOKENS, *continuations, *initials)
        return bool(continuations and initials) and self.vocabulary[: len(alphabet)] == alphabet

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text` between `[CLS]` and `[SEP]`, which `decode` removes."""
        return [self.start_id, *super().encode(text), self.eos_id]

    def get_special_token_ids(self) -> tuple[Ids, Ids]:
        return np.array([self.start_id], np.int32), np.array([self.eos_id], np.int32)

    def join(self, tokens: list[str]) -> str:
        return apply_rules(DETOKENIZATION_RULES, " ".join(tokens))

    def get_config(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            **self.normalization,
            "special_tokens": self.special_tokens,
            "nfc": self.nfc,
            "added_tokens": self.added_tokens,
            "num_pieces": self.num_pieces,
            "vocabulary": list(self.vocabulary),
        }
