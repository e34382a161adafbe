"""Files, signals, processes and optional imports, for any package."""
