"""What only maintainers run, through `./run`. None of it is installed."""
