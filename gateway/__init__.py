"""The gateway: admits requests, routes them through the stages, and combines the results."""
