"""Fits tiny models and saves the results.

Usage: `python -m tests.helpers.replicated OUTPUT_PATH STRATEGY NAME...`
"""

import sys

import keras
import numpy as np
import tensorflow as tf

from tests.helpers.tiny import FACTORIES


def create_mirrored_strategy():
    logical_devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], logical_devices
    )
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


STRATEGIES = {
    "alone": tf.distribute.get_strategy,
    "mirrored": create_mirrored_strategy,
    "workers": tf.distribute.MultiWorkerMirroredStrategy,
}


def main(output_path, strategy_name, *names):
    strategy = STRATEGIES[strategy_name]()
    results = {}
    for name in names:
        # Each worker gets a different seed, which must not affect the result.
        keras.utils.set_random_seed(getattr(strategy.cluster_resolver, "task_id", 0))
        with strategy.scope():
            model, dataset = FACTORIES[name]()
            model.compile(keras.optimizers.SGD(0.5, momentum=0.5, global_clipnorm=0.2))
        initial_weights = np.concatenate(model.get_weights(), axis=None)
        history = model.fit(dataset, epochs=2, validation_data=dataset, verbose=0).history
        results[f"{name} change"] = np.concatenate(model.get_weights(), axis=None) - initial_weights
        results |= {f"{name} {key}": values for key, values in history.items()}
    np.savez(output_path, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
