"""Third-party trainers, run for real. Each file needs the packages that environments.py lists for it."""
