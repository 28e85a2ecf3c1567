"""Communication between the service's processes."""
