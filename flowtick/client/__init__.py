"""The Python client: keywords in, NumPy arrays out."""
