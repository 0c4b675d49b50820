"""The Python side of the plugin: settings, their compiled form, and starting a timed swtpm."""
