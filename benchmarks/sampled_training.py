"""Perplexity with the exact and the sampled gradient: `python -m benchmarks.sampled_training`.

Runs the `rnnlm-ptb` recipe, narrower and shorter, on the Penn Treebank with each gradient and seed.
"""

import statistics
import tempfile
from pathlib import Path

import tf_nlm
from benchmarks.measure import Rows, print_table

SEEDS = (1, 2, 3)
SHORT_RUN_OVERRIDES = {
    "width": 128,
    "embedding_width": 64,
    "epochs": 2,
    "data.conventions": "treebank",
}


def measure_perplexities() -> Rows:
    train, valid = (tf_nlm.data.load("ptb", split) for split in ("train", "valid"))
    for gradient in ("exact", "sampled"):
        perplexities = []
        for seed in SEEDS:
            overrides = {**SHORT_RUN_OVERRIDES, "gradient": gradient, "seed": seed}
            with tempfile.TemporaryDirectory() as directory:
                output_directory = Path(directory) / "model"
                result = tf_nlm.training.train(
                    "rnnlm-ptb", output_directory, train=train, valid=valid, overrides=overrides
                )
            perplexities.append(result.scores["valid"]["perplexity"])
        yield {
            "gradient": gradient,
            **{f"seed {seed}": value for seed, value in zip(SEEDS, perplexities, strict=True)},
            "mean": statistics.mean(perplexities),
        }


if __name__ == "__main__":
    print_table("Validation perplexity", measure_perplexities())
