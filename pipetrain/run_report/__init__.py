"""What a run did or a model is, as text, as JSON or as a page."""
