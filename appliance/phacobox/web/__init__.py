"""The web interface: a Flask application and its server."""
