"""What every backend is made of: stages, lanes, links and workers."""
