"""The published designs and experiments. Only the command line and scenarios import this."""
