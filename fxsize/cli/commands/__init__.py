"""One module for each command. `register` adds its parser; none imports torch before it runs."""
