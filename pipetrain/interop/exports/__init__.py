"""Writing a model for another tool. Each format has a module with a function `write`."""
