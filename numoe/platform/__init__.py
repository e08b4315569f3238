"""Everything that is Linux's own. No other Python code reads /proc, /sys or /dev, or makes a call that only Linux has."""
