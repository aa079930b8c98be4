"""Starts the services as processes, here or on a Ray cluster, and keeps them running."""
