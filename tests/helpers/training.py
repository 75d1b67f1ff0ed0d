"""A small training run, and its interruption."""

import tf_nlm
from tf_nlm.training import trainer

SMALL = {
    "width": 32,
    "embedding_width": 16,
    "epochs": 3,
    "batch_size": 4,
    "sequence_length": 8,
    "learning_rate": 0.02,
}


def train(output_directory, lines, **options):
    options = {"overrides": SMALL, "quiet": True, **options}
    return tf_nlm.training.train("rnnlm-ptb", output_directory, train=lines, **options)


def interrupt_at(monkeypatch, step):
    original = trainer.Trainer.on_train_batch_end

    def run_and_interrupt(self, batch, logs):
        original(self, batch, logs)
        if self.progress.step == step:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer.Trainer, "on_train_batch_end", run_and_interrupt)
