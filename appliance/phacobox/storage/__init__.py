"""The data directory: one directory per case, and a SQLite index derived from them."""
