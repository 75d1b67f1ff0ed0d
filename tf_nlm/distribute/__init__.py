"""Training on the replicas and workers of `tf.distribute`."""
