"""A sample request for a translator, in its source language."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from tf_nlm.tasks import Seq2Seq


SENTENCES = (
    "A man is reading a book.",
    "Ein Mann liest ein Buch.",
    "Un homme lit un livre.",
    "Un hombre lee un libro.",
    "Un uomo legge un libro.",
    "Um homem lê um livro.",
    "Een man leest een boek.",
    "Мужчина читает книгу.",
    "一个男人在看书。",
    "男性が本を読んでいます。",
)


def choose_sample_source(model: "Seq2Seq") -> str:
    """Returns the element of `SENTENCES` from which `model` best predicts another.

    A model does not record its languages, and its training text must not go into an export.
    """
    pairs = [
        (source, target)
        for source, target in itertools.permutations(SENTENCES, 2)
        if model.can_encode(source, target)
        and model.tokenizer.unk_id not in model.encode_target(target)
    ]
    if not pairs:
        return SENTENCES[0]

    def compute_token_losses(inputs: dict[str, Any]) -> Any:
        hidden = model.compute_hidden_states(inputs, training=False)
        return model.head.loss(inputs["labels"], hidden, reduction="none")

    sources, targets = zip(*pairs, strict=True)
    ((inputs, labels),) = model.create_batch_generator(sources, targets, len(pairs))(None)
    losses = model.run_traced(compute_token_losses, {**inputs, "labels": labels})
    return str(sources[np.argmin(losses.sum(axis=1) / (labels >= 0).sum(axis=1))])
