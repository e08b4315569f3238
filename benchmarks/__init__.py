"""`make bench` runs compare.py, and `make hardware-check` runs hardware_check.py."""
