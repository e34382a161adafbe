"""The command line: flags become a config, and one module runs each command."""
