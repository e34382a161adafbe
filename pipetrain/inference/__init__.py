"""Setting a trained model up on its lanes, and searching for its translations."""
