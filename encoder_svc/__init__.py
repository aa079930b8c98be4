"""The encoder service: text or token IDs in, embeddings out."""
