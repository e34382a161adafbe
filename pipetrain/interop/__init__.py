"""Reading other tools' models, and exporting ours to them."""
