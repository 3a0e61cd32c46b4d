"""Evaluation of the model over shards of subjects, in threads or on a device."""
