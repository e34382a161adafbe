"""What a run stores: the checkpoint format, the run's folder and averages."""
