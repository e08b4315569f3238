"""Everything that is Linux's own. No other Python code reads /proc, /sys or /dev, or makes Linux's own calls."""
