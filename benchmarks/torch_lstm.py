"""The LSTM language model as it is usually written and trained in PyTorch."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tf_nlm.common.types import IGNORE, Ids
from tf_nlm.data.batches import (
    MAX_BATCH_TOKENS,
    bucket_by_length,
    collate_sentences,
)
from tf_nlm.data.bptt import BpttBatches
from tf_nlm.tasks import LanguageModel
from tf_nlm.tasks.language_model import MAX_BATCH_SIZE
from tf_nlm.text import WordTokenizer

BATCH_SIZE, SEQUENCE_LENGTH, DROPOUT, LEARNING_RATE, CLIP_NORM = 20, 35, 0.2, 20.0, 0.25
RECURRENT_WINDOW_LENGTH = 512  # Logits of this many tokens stay in the CPU cache.


class TorchLSTM(nn.Module):
    def __init__(self, tokenizer: WordTokenizer, width: int, tied: bool) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.embedding = nn.Embedding(tokenizer.vocabulary_size, width)
        self.lstm = nn.LSTM(width, width, 2, dropout=DROPOUT)
        self.dropout = nn.Dropout(DROPOUT)
        self.head = nn.Linear(width, tokenizer.vocabulary_size)
        for table in (self.embedding.weight, self.head.weight):
            nn.init.uniform_(table, -0.1, 0.1)
        nn.init.zeros_(self.head.bias)
        if tied:
            self.head.weight = self.embedding.weight

    def copy_from(self, lm: LanguageModel) -> None:
        values = {
            "embedding.weight": lm.network.embedding.embeddings.numpy(),
            "head.weight": lm.head.table.numpy(),
            "head.bias": lm.network.head.bias.numpy(),
        }
        for i, layer in enumerate(lm.network.stack.forwards):
            values[f"lstm.weight_ih_l{i}"] = layer.projection.kernel.numpy().T
            values[f"lstm.weight_hh_l{i}"] = layer.cell.recurrent_kernel.numpy().T
            values[f"lstm.bias_ih_l{i}"] = layer.projection.bias.numpy()
            values[f"lstm.bias_hh_l{i}"] = np.zeros(layer.projection.bias.shape)
        self.load_state_dict({name: torch.tensor(value) for name, value in values.items()})

    def forward(self, ids: Ids, state: Any = None) -> tuple[Any, Any]:
        """Maps `[batch, time]` ids to `[time, batch, width]` outputs and the new state."""
        x, state = self.lstm(self.dropout(self.embedding(_to_time_major(ids))), state)
        return self.dropout(x), state

    def iterate_losses(
        self, stream: Ids, batch_size: int, length: int
    ) -> Iterator[tuple[Any, int]]:
        """Yields each window's mean loss and token count, carrying the state across windows."""
        state = None
        for inputs, labels in BpttBatches(stream, self.tokenizer.eos_id, batch_size, length):
            hidden, state = self(inputs["ids"], state)
            state = tuple(tensor.detach() for tensor in state)
            logits = self.head(hidden).flatten(0, 1)
            loss = functional.cross_entropy(logits, _to_time_major(labels).flatten())
            yield loss, int((labels != IGNORE).sum())

    def fit(self, stream: Ids, learning_rate: float = LEARNING_RATE) -> None:
        self.train()
        optimizer = torch.optim.SGD(self.parameters(), learning_rate)
        for loss, _ in self.iterate_losses(stream, BATCH_SIZE, SEQUENCE_LENGTH):
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(self.parameters(), CLIP_NORM)
            optimizer.step()

    @torch.inference_mode()
    def perplexity(self, lines: list[str], batch_size: int = 1) -> float:
        self.eval()
        stream = self.tokenizer.encode_stream(lines)
        losses = self.iterate_losses(stream, batch_size, RECURRENT_WINDOW_LENGTH // batch_size)
        return math.exp(
            sum(float(loss) * token_count for loss, token_count in losses) / len(stream)
        )

    @torch.inference_mode()
    def score(self, texts: list[str]) -> Any:
        self.eval()
        scores = torch.zeros(len(texts))
        for indices, ids, lengths in self._iterate_batches(texts):
            hidden, _ = self(ids[:, :-1])
            positions, row_ids = np.nonzero(np.arange(len(hidden))[:, None] <= lengths)
            hidden_chunks = hidden[positions, row_ids].split(RECURRENT_WINDOW_LENGTH)
            labels = (
                torch.from_numpy(ids[row_ids, positions + 1]).long().split(RECURRENT_WINDOW_LENGTH)
            )
            losses = [
                functional.cross_entropy(self.head(hidden_chunk), label_chunk, reduction="none")
                for hidden_chunk, label_chunk in zip(hidden_chunks, labels, strict=True)
            ]
            scores.index_add_(0, torch.tensor(indices)[row_ids], -torch.cat(losses))
        return scores.numpy()

    @torch.inference_mode()
    def generate(self, prompts: list[str], max_new_tokens: int = 20) -> list[str]:
        """Decodes greedily. All `prompts` must have the same length."""
        self.eval()
        texts, eos_id = [""] * len(prompts), self.tokenizer.eos_id
        for indices, ids, _ in self._iterate_batches(prompts):
            last_ids, state = ids[:, :-1], None
            tokens: list[Ids] = []
            is_finished = np.zeros((len(indices), 1), bool)
            while len(tokens) < max_new_tokens and not is_finished.all():
                hidden, state = self(last_ids, state)
                last_ids = self.head(hidden[-1]).argmax(1, keepdim=True).numpy()
                is_finished |= last_ids == eos_id
                tokens.append(np.where(is_finished, eos_id, last_ids))
            for index, generated_ids in zip(indices, np.hstack(tokens), strict=True):
                texts[index] = self.tokenizer.decode(generated_ids[generated_ids != eos_id])
        return texts

    def _iterate_batches(self, texts: list[str]) -> Iterator[tuple[list[int], Ids, Ids]]:
        sentences = [self.tokenizer.encode(text) for text in texts]
        for indices in bucket_by_length(
            [len(x) + 2 for x in sentences], MAX_BATCH_SIZE, MAX_BATCH_TOKENS
        ):
            batch = [sentences[index] for index in indices]
            yield indices, *collate_sentences(batch, self.tokenizer.eos_id)


def _to_time_major(ids: Ids) -> Any:
    return torch.from_numpy(ids.T).long().contiguous()
