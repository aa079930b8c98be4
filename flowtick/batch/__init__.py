"""Batch jobs: a prompt file becomes rows, each row a request, and the results a folder. See docs/batch.md."""

from flowtick.errors import invalid

# Here, so that the command's help can list them without loading a reader.
FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet", "arrow")


def check_output_type(output_type: str) -> None:
    if output_type not in ("png", "latent"):
        raise invalid("output_type", "a batch writes PNG files or latents; give png or latent")
