"""The two commands: run_expt.py and cdplugin."""
