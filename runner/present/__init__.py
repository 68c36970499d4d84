"""Records for people to read. Everything here only reads records."""
