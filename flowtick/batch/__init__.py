"""Batch jobs: a prompt file becomes rows, each row a request, and the results a folder. See docs/batch.md."""

# Here, so that the command's help can list them without loading a reader.
FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet")
