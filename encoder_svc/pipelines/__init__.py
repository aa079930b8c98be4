"""The encoder halves. Each module offers its class as `Pipeline`."""
