"""Comparisons with other engines and with the limits of the machine."""
