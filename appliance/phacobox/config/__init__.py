"""The schema, loading and saving of phacobox.toml."""
