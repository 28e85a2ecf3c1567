"""One blueprint per module. `app.BLUEPRINT_MODULES` lists them."""
