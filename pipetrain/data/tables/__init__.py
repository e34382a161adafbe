"""Files that hold both languages: TSV, CSV, JSON lines, Parquet and TMX."""
