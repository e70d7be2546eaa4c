"""The command line: turns flags into settings, runs one job, and does all of the printing."""
