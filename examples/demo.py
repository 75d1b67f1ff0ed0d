"""Scores and continues a few sentences with the bundled RNN. Nothing is downloaded."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tf_nlm

SENTENCES = [
    "The company said it expects to report a loss.",
    "The company loss it a expects said report to.",
    "The company didn't say, Monday, why sales fell 12%.",
]
PROMPTS = ["The company said", "Stock prices", "Analysts expect the"]

lm = tf_nlm.zoo.load("rnnlm-ptb")

print("Log probability (higher is more probable)")
for sentence, score in zip(SENTENCES, lm.score(SENTENCES), strict=True):
    print(f"{score:8.2f}  {sentence}")

print("\nContinuations (beam search)")
continuations = lm.generate(PROMPTS, num_beams=4, length_penalty=0.5)
for prompt, continuation in zip(PROMPTS, continuations, strict=True):
    print(f"  {prompt} ... {continuation}")
