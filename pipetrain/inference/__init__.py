"""Opening a trained model, searching for its translations and scoring them."""
