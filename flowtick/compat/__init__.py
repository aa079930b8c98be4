"""Other projects' interfaces on top of the client, so that the gateway admits their requests like any other."""
