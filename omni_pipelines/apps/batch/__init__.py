"""Many jobs to a folder of files, on one machine or several."""
