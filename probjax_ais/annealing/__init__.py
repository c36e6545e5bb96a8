"""Tools around `ais`: schedules, bounds on log Z, and chains from the ends of runs."""
