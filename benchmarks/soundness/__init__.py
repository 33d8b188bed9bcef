"""Checks that take too long for the tests: faults, other commits and Sample Factory."""
