"""From a sweep file to its runs, on this machine or on Slurm."""
