"""Files on disk: how they are written safely, and how users' files are read."""
