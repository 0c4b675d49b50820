"""The targets of speed and accuracy, each beside stock swtpm. A module's `run` gives its rows."""
