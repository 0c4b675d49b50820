pytest_plugins = ["fixtures.lab"]
