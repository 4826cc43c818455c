"""diffusers' schedulers, which are ODE solvers, set up for one request and made free of host waits."""
