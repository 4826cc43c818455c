"""diffusers' schedulers, set up for one run and made free of host waits."""
