"""The command line: one module per subcommand, plus shared options and terminal output."""
