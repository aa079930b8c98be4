"""The denoiser halves. Each module offers its class as `Pipeline`."""
