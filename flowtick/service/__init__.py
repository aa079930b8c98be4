"""What every service process is made of: its channels, its server, its logs and its life."""
