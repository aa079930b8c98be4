"""The denoise service: advances every live request by one step a tick."""
