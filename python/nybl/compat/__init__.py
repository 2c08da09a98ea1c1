"""Other libraries' interfaces, served by nybl."""
